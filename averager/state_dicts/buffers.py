"""Recognises the tensors of a state dict whose mean would be wrong: state buffers and quantized weights."""

import re
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from averager.dtypes import FLOAT_FORMATS, INTEGER_ITEMSIZES, ITEMSIZES
from averager.engine import arithmetic
from averager.engine.arithmetic import ScaledWeights
from averager.formats.words import get_word_stems, make_word_set
from averager.state_dicts import sampling
from averager.state_dicts.names import Tensors, is_variance, iter_tensor_specs
from averager.storage.files import ReadBatch
from averager.tensors.geometry import Box, split_into_boxes
from averager.tensors.lazy import Array, Tensor

ROTARY_FREQUENCIES = "inv_freq"
_BLOCK_ELEMENTS = 1 << 16
_STATE_SUFFIXES = ("_u", ".u", "/u", "_u:0", "u0", "mask", "zero_point", "histogram", "vars/1")
_PACKED_SUFFIXES = ("qweight", ".q_weight", ".W_q", "weight_packed")
_WEIGHT_WORDS = make_word_set("weight weights kernel w codes qzeros")
_CODE_DTYPES = {name for name, size in ITEMSIZES.items() if size == 1 or name in INTEGER_ITEMSIZES} - {"bool"}
# Few jobs need these patterns, so they are compiled on first use.
_ROW_VECTOR_NAME = r"(.*[./])(u0?|vector_u(?::0)?|vars/1)"
_PARAMETRIZATION_NAME = r"(.*parametrizations\.[^.]+\.)\d+\.(?:_u|mask)"
_MASK_CONTAINER_NAME = r"(\w+_)?masks?(_dict)?\."
_TIEABLE_NAME = r"emb|wte|shared|lm_head|predictions"
_SCALE_NAME = r"(?i)(^|[._])(scales?|scale_inv|absmax|scb)([._]\d*)?$|scale_(inv|weight)"
_COUNTER_NAME = r"(^|[._])(num_batches_tracked|n_averaged|steps?|iters?|iterations?|updates|count(er)?)$"


def read_samples(tensors: Sequence[Tensor]) -> list[Array]:
    """Return up to 1,024 values from the middle of each float tensor, as float64, in one batch of reads."""
    batch = ReadBatch()
    arrays = [tensor.request_array(sampling.get_middle_box(tensor.shape, 1024), batch) for tensor in tensors]
    batch.flush()
    with np.errstate(invalid="ignore"):
        return [
            arithmetic.decode_floats(array.reshape(-1), tensor.dtype).astype(np.float64)
            for array, tensor in zip(arrays, tensors, strict=True)
        ]


def are_same_shape_floats(tensors: Sequence[Tensor]) -> bool:
    return all(tensor.dtype in FLOAT_FORMATS and tensor.shape == tensors[-1].shape for tensor in tensors)


def are_tensors_equal(first: Tensor, second: Tensor) -> bool:
    """Compare two tensors bit by bit, stopping at the first block that differs."""
    if (first.dtype, first.shape) != (second.dtype, second.shape) or first.dtype not in ITEMSIZES:
        return False
    return first.identity == second.identity or all(
        first.read_array(box).tobytes() == second.read_array(box).tobytes()
        for box in _iter_blocks([first, second], 16 * _BLOCK_ELEMENTS)
    )


def find_stored_ties(tensors: Tensors, known: Collection[str]) -> dict[str, str]:
    """Map each other name that is a copy of a tensor in `known` to it. Files may store a tie twice."""
    others = [name for name in tensors if name not in known and tensors[name].dtype in FLOAT_FORMATS]
    shapes = {tensors[name].shape for name in others}
    candidates = (
        [name for name in tensors if name in known and tensors[name].shape in shapes] if others else []
    )
    if not any(re.search(_TIEABLE_NAME, name) for name in (*others, *candidates)):
        return {}
    ties, by_sample = dict[str, str](), dict[bytes, list[str]]()
    for name in (name for name in (*candidates, *others) if tensors[name].dtype in FLOAT_FORMATS):
        (sample,) = read_samples([tensors[name]])
        equal_names = by_sample.setdefault(sample.tobytes(), [])
        # Unrelated tensors may have the same initial value: zeros, or a constant vector.
        if name in known and sample.any() and (len(tensors[name].shape) > 1 or np.ptp(sample)):
            equal_names.append(name)
        for other in equal_names if name not in known else ():
            if re.search(_TIEABLE_NAME, f"{name} {other}") and are_tensors_equal(
                tensors[name], tensors[other]
            ):
                ties[name] = other
                break
    return ties


def _iter_blocks(tensors: Sequence[Tensor], limit: int) -> Iterator[Box]:
    is_splittable = all(tensor.is_splittable for tensor in tensors)
    yield from split_into_boxes(tensors[0].shape, limit if is_splittable else tensors[0].size)


def find_state_buffers(tensors: Tensors) -> set[str]:
    """Return the names of spectral normalization vectors, pruning masks and quantization observers."""
    names: set[str] = set()
    for name in [name for name in tensors if name.endswith(_STATE_SUFFIXES)]:
        for find_names in (_find_spectral_norm_state, _find_pruning_mask, _find_observer_state):
            names.update(state_name for state_name in find_names(name, tensors) if state_name in tensors)
    return names


def _find_spectral_norm_state(name: str, tensors: Tensors) -> list[str]:
    """Only `u` identifies it: weight normalization has a `v` too, which is trained."""
    if names := _find_row_vector_state(name, tensors):
        return names
    if name.endswith("_u"):
        stem = name.removesuffix("_u")
        weight_names = [f"{stem}_orig", f"{stem}_bar", stem]
        if re.fullmatch(_PARAMETRIZATION_NAME, name) or _is_singular_vector(name, weight_names, tensors):
            return [name, f"{stem}_v"]
    elif name.rpartition(".")[2] == "u0":
        stem = name.removesuffix("u0")
        if _is_singular_vector(name, [f"{stem}weight"], tensors):
            return [name, f"{stem}sv0"]
    return []


def _find_row_vector_state(name: str, tensors: Tensors) -> list[str]:
    """Return the name of a `u` that is a single row, with that of its `sigma` if there is one."""
    match, shape = re.fullmatch(_ROW_VECTOR_NAME, name), tensors[name].shape
    if not match or len(shape) != 2 or shape[0] != 1:
        return []
    layer, leaf = match.groups()
    if leaf == "vars/1":  # unnamed, after a second copy of the wrapped layer's kernel
        copy, kernel = tensors.get(f"{layer}vars/0"), tensors.get(f"{layer}layer/vars/0")
        return [name] if copy is not None and kernel is not None and copy.shape == kernel.shape else []
    if leaf.startswith("vector_u"):
        return [name]
    sigma = tensors.get(f"{layer}sigma")
    return [name, f"{layer}sigma"] if sigma is not None and not sigma.shape else []


def _is_singular_vector(name: str, weight_names: list[str], tensors: Tensors) -> bool:
    """Return whether `name` is a vector whose length is a dimension of one of the matrices."""
    vector = tensors[name]
    shapes = [tensors[weight_name].shape for weight_name in weight_names if weight_name in tensors]
    return vector.size in vector.shape and any(len(shape) > 1 and vector.size in shape for shape in shapes)


def _find_pruning_mask(name: str, tensors: Tensors) -> list[str]:
    if not name.endswith("mask"):
        return []
    match = re.fullmatch(_PARAMETRIZATION_NAME, name)
    weight = tensors.get(f"{match[1]}original" if match else name.removesuffix("mask") + "orig")
    return [name] if weight is not None and weight.shape == tensors[name].shape else []


def _find_observer_state(name: str, tensors: Tensors) -> list[str]:
    """A scale must agree with its integer zero point, and both with the range that they were derived from."""
    if name.endswith("zero_point") and tensors[name].dtype in INTEGER_ITEMSIZES:
        stem = name.removesuffix("zero_point")
        weight = tensors.get(stem.removesuffix("weight_") + "weight")
        if weight is None or weight.dtype not in INTEGER_ITEMSIZES:
            observer = f"{stem}activation_post_process"
            return [name, f"{stem}scale", f"{observer}.min_val", f"{observer}.max_val"]
    elif name.endswith("histogram") and (stem := name.removesuffix("histogram")) + "min_val" in tensors:
        return [name, f"{stem}min_val", f"{stem}max_val"]
    return []


def find_binary_masks(tensors: Tensors, prefix: str = "") -> set[str]:
    """Return the names of float masks of zeros and ones. A mask with other values is trained."""
    masks = (name for name in find_mask_candidates(tensors, prefix) if tensors[name].dtype in FLOAT_FORMATS)
    return {name for name in masks if np.isin(read_samples([tensors[name]]), (0, 1)).all()}


def find_mask_candidates(tensors: Tensors, prefix: str) -> Iterator[str]:
    """Yield the tensors that are named and shaped like the mask of a weight."""
    for name in [name for name in tensors if "mask" in prefix + name]:
        stem = name.removesuffix("mask")
        weight = tensors.get(stem[:-1] if stem.endswith("_") else f"{stem}weight")
        masks_weight = stem != name and weight is not None and weight.shape == tensors[name].shape
        if masks_weight or re.match(_MASK_CONTAINER_NAME, prefix + name):
            yield name


def find_negative_variances(
    inputs: Sequence[Tensors], copied: Collection[str], weights: ScaledWeights
) -> set[str]:
    """Return the names of the variances whose mean has a negative element, as negative weights can cause."""
    if weights.positive:
        return set()
    names = (name for name in inputs[-1] if name not in copied and is_variance(name))
    return {name for name in names if _has_negative_mean([tensors[name] for tensors in inputs], weights)}


def _has_negative_mean(tensors: Sequence[Tensor], weights: ScaledWeights) -> bool:
    if not are_same_shape_floats(tensors):
        return False
    dtypes, is_negative = [tensor.dtype for tensor in tensors], False
    for box in _iter_blocks(tensors, _BLOCK_ELEMENTS):
        rows = [tensor.read_array(box).reshape(-1) for tensor in tensors]
        if any((values < 0).any() for values in map(arithmetic.decode_floats, rows, dtypes)):
            return False  # such as the logarithm of a variance
        mean = np.empty(rows[0].size)
        arithmetic.average_floats(rows, dtypes, weights, "float64", mean)
        is_negative |= bool((mean < 0).any())
    return is_negative


def is_constant_buffer(name: str, tensor: Tensor) -> bool:
    """Return whether `tensor` is an untrained buffer, which only some versions of a model save."""
    if tensor.dtype in INTEGER_ITEMSIZES:
        return not get_word_stems(name.rpartition(".")[2]) & _WEIGHT_WORDS
    match tensor.shape:
        case (1, 1, rows, columns) if rows == columns and name.endswith((".bias", "mask")):
            return True  # a causal mask
    return name.endswith((ROTARY_FREQUENCIES, ".masked_bias"))


def is_counter(name: str, tensor: Tensor) -> bool:
    return tensor.dtype in INTEGER_ITEMSIZES and tensor.size == 1 and bool(re.search(_COUNTER_NAME, name))


def is_packed_weight(name: object) -> bool:
    """Return whether a state dict entry that is not a tensor contains a quantized layer's weights."""
    return isinstance(name, str) and ("_all_weight_values." in name or name.endswith("_packed_params"))


def find_quantized_weights(tensors: Tensors) -> set[str]:
    """Return the names of quantized weights, whose codes are meaningless without their own scales."""
    # Four-bit codes may be stored in any dtype, with their scales under the weight's name.
    names = {name.removesuffix(".absmax") for name in tensors if name.endswith(".absmax")} & tensors.keys()
    names.update(name for name in tensors if name.endswith(_PACKED_SUFFIXES) and len(tensors[name].shape) > 1)
    specs = iter_tensor_specs(tensors)
    if candidates := [name for name, tensor in specs if tensor.dtype in _CODE_DTYPES and tensor.size > 1]:
        layers = set(map(_get_layer, candidates))
        scaled = {_get_layer(n) for n in tensors if _get_layer(n) in layers and re.search(_SCALE_NAME, n)}
        names.update(
            name for name in candidates if _is_quantized(name, tensors[name], _get_layer(name) in scaled)
        )
    return names


def _is_quantized(name: str, tensor: Tensor, has_scale: bool) -> bool:
    """Counters, indices, masks and the state of a random generator are integers too."""
    if tensor.dtype not in INTEGER_ITEMSIZES:
        return has_scale and not re.search(_SCALE_NAME, name)
    words = get_word_stems(name.rpartition(".")[2])
    if words & {"mask", "zero"}:
        return False
    is_weight = bool(words & _WEIGHT_WORDS) or (len(tensor.shape) > 1 and ITEMSIZES[tensor.dtype] < 8)
    return is_weight and (has_scale or ITEMSIZES[tensor.dtype] == 1)


def _get_layer(name: str) -> str:
    return name.rpartition(".")[0].removesuffix(".weight")
