"""The update of each nonlinear adapter method, as a function of its tensors.

Each function returns a sample of the update's elements. Constant factors are omitted, and so are frozen
random matrices and the base weights, which scale the error and the update alike.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from averager.formats.adapters import AdapterConfig, FactorReader
from averager.tensors.lazy import Array

_SAMPLE_LENGTH = 256


def _flatten_kernel(matrix: Array) -> Array:
    return matrix.reshape(len(matrix), -1)


def _sample_elements(values: Array, count: int = _SAMPLE_LENGTH) -> Array:
    """Return at most `count` elements, at indices that depend only on the size."""
    flat = values.reshape(-1)
    return flat if flat.size <= count else flat[np.random.default_rng(0).choice(flat.size, count, False)]


def _concatenate_samples(*samples: Array) -> Array:
    """Join samples of several terms, weighting each by its mean square and not by its size."""
    return np.concatenate([sample.reshape(-1) / math.sqrt(sample.size) for sample in samples])


def sample_product(read: FactorReader, up: str, down: str) -> Array:
    return np.asarray(_flatten_kernel(read(up, 0)) @ _flatten_kernel(read(down, 1)))


def sample_inferred_product(read: FactorReader) -> Array:
    """For two factors of unknown layout: the rank is the shortest common axis, and stacks share axis 0."""
    shapes = {role: shape[:2] if math.prod(shape[2:]) == 1 else shape for role, shape in read.shapes.items()}
    first, second = shapes.values()
    start = int(len(first) == len(second) == 3 and first[0] == second[0])
    rank = min(set(first[start:]) & set(second[start:]), default=0) if min(len(first), len(second)) > 1 else 0
    if not rank:
        return np.outer(*(_sample_elements(read(role)) for role in shapes))
    factors = []
    for role, shape in shapes.items():
        rank_axis = shape.index(rank, start)
        feature_axis = start + int(rank_axis == start)
        values = np.moveaxis(read(role, feature_axis, 64 if start else _SAMPLE_LENGTH), rank_axis, -1)
        factors.append(values.reshape(len(values) if start else 1, -1, rank)[:, :1024])
    return np.asarray(factors[0] @ factors[1].mT)


def _sample_lora(read: FactorReader, config: AdapterConfig) -> Array:
    """LoRA with a diagonal (AdaLoRA, KaSA), a convolution (LoCon) or blocks (BD-LoRA) in the product."""
    up_role, down_role = ("lora_B", "lora_A") if "lora_B" in read.shapes else ("lora_up", "lora_down")
    down = _flatten_kernel(read(down_role, 1))
    if (block_count := len(down) // read.shapes[up_role][1]) > 1:
        up = read(up_role).reshape(block_count, -1, len(down) // block_count)
        return up[:, :_SAMPLE_LENGTH] @ down.reshape(block_count, -1, down.shape[1])
    up = _flatten_kernel(read(up_role, 0))
    if "lora_mid" in read.shapes:
        return np.asarray(np.einsum("or,rs...,si->oi...", up, read("lora_mid"), down, optimize=True))
    for role in read.shapes.keys() & {"lora_E", "lora_diag"}:
        up = up * read(role).reshape(-1)
    return np.asarray(up @ down)


def _sample_lycoris_part(read: FactorReader, prefix: str, number: int) -> Array:
    """One part of LoHa or LoKr: a matrix, a product of two, or a Tucker decomposition."""
    matrix, core = f"{prefix}_w{number}", f"{prefix}_t{number}"
    if matrix in read.shapes:
        return read(matrix, 0)
    if core in read.shapes:
        sides = read(f"{matrix}_a", 1), read(f"{matrix}_b", 1)
        return np.asarray(np.einsum("rs...,ro,si->oi...", read(core), *sides, optimize=True))
    return sample_product(read, f"{matrix}_a", f"{matrix}_b")


def _sample_loha(read: FactorReader, config: AdapterConfig) -> Array:
    return _sample_lycoris_part(read, "hada", 1) * _sample_lycoris_part(read, "hada", 2)


def _sample_lokr(read: FactorReader, config: AdapterConfig) -> Array:
    return np.outer(*(_sample_elements(_sample_lycoris_part(read, "lokr", number), 512) for number in (1, 2)))


def _sample_hira(read: FactorReader, config: AdapterConfig) -> Array:
    prefix = "hira" if "hira_A" in read.shapes else "hira_embedding"
    return sample_product(read, f"{prefix}_B", f"{prefix}_A")


def _sample_vera(read: FactorReader, config: AdapterConfig) -> Array:
    return np.outer(read("vera_lambda_b", 0), read("vera_lambda_d", 0))


def _sample_pvera(read: FactorReader, config: AdapterConfig) -> Array:
    means = np.split(read("pvera_lambda_d"), 2)[0]  # the second half gives variances for training
    return np.outer(read("pvera_lambda_b", 0), _sample_elements(means))


def _sample_randlora(read: FactorReader, config: AdapterConfig) -> Array:
    return read("randlora_lambda", 0, 16)[:, :, None] * read("randlora_gamma", 1, 64)


def _sample_unilora(read: FactorReader, config: AdapterConfig) -> Array:
    values = read("unilora_theta_d", 0)  # both factors are gathered from this vector
    return np.outer(values, values)


def _sample_delora(read: FactorReader, config: AdapterConfig) -> Array:
    up, down = read("delora_B"), read("delora_A")
    norms = np.linalg.norm(up, axis=0).clip(1e-4) * np.linalg.norm(down, axis=1).clip(1e-4)
    down = read("delora_A", 1) * (read("delora_w_norm", 0) if "delora_w_norm" in read.shapes else 1)
    return np.asarray(read("delora_B", 0) * (read("delora_lambda") / norms) @ down)


def _sample_gralora(read: FactorReader, config: AdapterConfig) -> Array:
    down, up = read("gralora_A", 1, 64), read("gralora_B", 2, 64)
    count = len(down)
    down, up = down.reshape(count, down.shape[1], count, -1), up.reshape(count, count, -1, up.shape[2])
    terms = [np.einsum("aibr,baro->aibo", down, up)]
    if "gralora_A_general" in read.shapes:
        terms.append(sample_product(read, "gralora_B_general", "gralora_A_general"))
    return _concatenate_samples(*terms)


def _sample_glora(read: FactorReader, config: AdapterConfig) -> Array:
    paths = sorted(role.removesuffix(".Xd") for role in read.shapes if role.endswith(".Xd"))
    products = [
        sample_product(read, f"{path}.Xd", f"{path}.Xu") for path in paths if f"{path}.Xu" in read.shapes
    ]
    return _concatenate_samples(np.zeros(1), *products)  # vectors and constants are linear


def _sample_adamss(read: FactorReader, config: AdapterConfig) -> Array:
    basis = read("adamss_newB", 1)
    subspaces = sorted(role.removeprefix("adamss_A") for role in read.shapes if role.startswith("adamss_A"))
    return np.concatenate([read(f"adamss_B{key}") @ read(f"adamss_A{key}") @ basis for key in subspaces])


def _sample_hra(read: FactorReader, config: AdapterConfig) -> Array:
    """A product of Householder reflections is I - V T V'."""
    vectors = read("hra_u")
    identity = np.eye(vectors.shape[1])
    if config.get("apply_GS"):
        vectors, core = np.linalg.qr(vectors).Q, 2 * identity
    else:
        vectors = vectors / np.linalg.norm(vectors, axis=0)
        core = np.linalg.inv(identity / 2 + np.triu(vectors.T @ vectors, 1))
    rows = vectors[:: math.ceil(len(vectors) / _SAMPLE_LENGTH)]
    return np.asarray(rows @ core @ rows.T)


def _unpack_skew_symmetric(upper_triangles: Array) -> Array:
    size = (1 + math.isqrt(1 + 8 * upper_triangles.shape[-1])) // 2
    matrices = np.zeros((*upper_triangles.shape[:-1], size, size))
    matrices[..., *np.triu_indices(size, 1)] = upper_triangles
    return matrices - matrices.mT


def _limit_norm(matrices: Array, limit: float) -> Array:
    norms = np.linalg.norm(matrices, axis=(-2, -1), keepdims=True)
    return np.asarray(matrices * (limit / norms.clip(limit)))


def _apply_cayley(skew: Array, config: AdapterConfig) -> Array:
    """Return the Cayley transform (I + Q) / (I - Q), or PEFT's truncated Neumann series for it."""
    identity = np.eye(skew.shape[-1])
    if not config.get("use_cayley_neumann"):
        return np.linalg.solve(identity - skew, identity + skew)
    term_count = min(config.get("num_cayley_neumann_terms") or 5, 64)
    coefficients = [2] * (term_count - 1) if term_count < 3 else [2] * max(term_count - 2, 2) + [1]
    result = power = identity
    for coefficient in coefficients:
        power = power @ skew
        result = result + coefficient * power
    return result


def _sample_oft(read: FactorReader, config: AdapterConfig) -> Array:
    (role,) = read.shapes
    shape = read.shapes[role]
    blocks = read(role, 0, max((1 << 16) // math.prod(shape[1:]), 1))
    skew = _unpack_skew_symmetric(blocks) if len(shape) == 2 else blocks - blocks.mT
    if config.get("coft"):
        skew = _limit_norm(skew, config.get("eps", 6e-5) / math.sqrt(shape[0]))
    return np.asarray(_apply_cayley(skew, config) - np.eye(skew.shape[-1]))


def _sample_boft(read: FactorReader, config: AdapterConfig) -> Array:
    """Applies the rotations to random vectors. A fixed random permutation replaces the butterfly."""
    blocks, generator = read("boft_R"), np.random.default_rng(0)
    probes = rotated = generator.normal(size=(blocks.shape[1] * blocks.shape[2], 32))
    for rotations in _apply_cayley((blocks - blocks.mT) / 2, {}):
        order, previous = generator.permutation(len(probes)), rotated
        rotated = np.empty_like(probes)
        rotated[order] = (rotations @ previous[order].reshape(len(rotations), -1, 32)).reshape(probes.shape)
    outputs = np.outer(_sample_elements(read("boft_s")), _sample_elements(rotated, 1024))
    return np.asarray(outputs - _sample_elements(probes, 1024))


def _sample_psoft(read: FactorReader, config: AdapterConfig) -> Array:
    matrix = read("psoft_R")
    if matrix.ndim == 1:
        skew = _unpack_skew_symmetric(matrix)
        if config.get("use_cayley_neumann") and (limit := config.get("cayley_neumann_eps")):
            skew = _limit_norm(skew, limit)
        matrix = _apply_cayley(skew, config)
    if "psoft_R.vector_b" in read.shapes:
        matrix = read("psoft_R.vector_b")[:, None] * matrix
    if "psoft_R.vector_a" in read.shapes:
        matrix = matrix * read("psoft_R.vector_a")
    return matrix - np.eye(len(matrix))


def _sample_road(read: FactorReader, config: AdapterConfig) -> Array:
    angles, gains = read("road_theta"), read("road_alpha")
    cosines, sines = gains * np.cos(angles), gains * np.sin(angles)
    if config.get("variant") == "road_4":  # alternate groups belong to the cosines and to the sines
        shape = (-1, 2, config.get("group_size", 64))
        cosines, sines = cosines.reshape(shape)[:, 0], sines.reshape(shape)[:, 1]
    return np.stack([cosines - 1, sines])


def _sample_gated_prompt(read: FactorReader, config: AdapterConfig) -> Array:
    return np.asarray(read("adaption_gate") * read("adaption_prompt"))


def _sample_multitask_prompt(read: FactorReader, config: AdapterConfig) -> Array:
    product: Array = read("prefix_task_cols") @ read("prefix_task_rows", 2)
    return product * read("prompt_embeddings", 1) if "prompt_embeddings" in read.shapes else product


class Method(NamedTuple):
    """Regular expressions for one component of a tensor name, and the update of the matching tensors."""

    marker: str  # a tensor that only this method has
    roles: str
    sample_update: Callable[[FactorReader, AdapterConfig], Array]


LORA = Method("lora_(E|diag|mid)", "lora_(A|B|E|diag|down|up|mid)", _sample_lora)
METHODS = (
    LORA,
    Method("hada_w[12]_b", r"hada_[wt][12](_[ab])?", _sample_loha),
    Method("lokr_w[12](_a)?", r"lokr_[wt][12](_[ab])?", _sample_lokr),
    Method("hira_(embedding_)?A", "hira_(embedding_)?[AB]", _sample_hira),
    Method("vera_lambda_d", "vera_lambda_[bd]", _sample_vera),
    Method("pvera_lambda_d", "pvera_lambda_[bd]", _sample_pvera),
    Method("randlora_gamma", "randlora_(lambda|gamma)", _sample_randlora),
    Method("unilora_theta_d", "unilora_theta_d", _sample_unilora),
    Method("delora_lambda", "delora_(A|B|lambda|w_norm)", _sample_delora),
    Method("gralora_A", "gralora_[AB](_general)?", _sample_gralora),
    Method("glora_[A-E]", "glora_[A-E]", _sample_glora),
    Method("adamss_A", "adamss_(A|B|newB)", _sample_adamss),
    Method("hra_u", "hra_u", _sample_hra),
    Method("oft_(R|r|blocks)", "oft_(R|r|blocks)", _sample_oft),
    Method("boft_R", "boft_[Rs]", _sample_boft),
    Method("psoft_R", "psoft_R", _sample_psoft),
    Method("road_theta", "road_(theta|alpha)", _sample_road),
    Method("adaption_gate", "adaption_(gate|prompt)", _sample_gated_prompt),
    Method("prefix_task_cols", "prefix_task_(cols|rows)|prompt_embeddings", _sample_multitask_prompt),
)
