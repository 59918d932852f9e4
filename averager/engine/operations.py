"""Output tensors that are yet to be computed, and the operations that compute them."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from averager.dtypes import COMPLEX_COMPONENT_DTYPES, INTEGER_ITEMSIZES, STORAGE_DTYPES
from averager.engine import arithmetic
from averager.engine.arithmetic import ScaledWeights
from averager.engine.kernel_loader import Kernel
from averager.errors import NumericError, Suggestion
from averager.tensors.geometry import Shape
from averager.tensors.lazy import Array, Tensor


@dataclass(frozen=True, eq=False, slots=True)
class MergeOperation:
    """How to merge the inputs of a tensor. Tensors that share an operation can be merged in one call.

    Attributes:
        method: "newest" and "equal" both copy the newest input. If another input differs, "newest" reports
            that and "equal" raises an error.
        labels: The path of each input, for error messages.
    """

    method: Literal["mean", "newest", "equal"]
    input_dtypes: tuple[str, ...]
    output_dtype: str
    weights: ScaledWeights
    labels: tuple[str, ...]
    allow_nonfinite: bool = False

    def apply(self, rows: Sequence[Array], out: Array, name: str, kernel: Kernel | None = None) -> bool:
        """Merge `rows` into `out`. Return whether the newest input was copied although another differs."""
        if self.method != "mean":
            return self._copy_newest(rows, out, name)
        if self.output_dtype in INTEGER_ITEMSIZES:
            self._average_integers(rows, out, name)
        else:
            self._average_floats(rows, out, name, kernel)
        return False

    def _copy_newest(self, rows: Sequence[Array], out: Array, name: str) -> bool:
        out[...] = rows[-1]
        index = next((i for i, row in enumerate(rows[:-1]) if not _are_identical(row, rows[-1])), None)
        if index is not None and self.method == "equal":
            problem = (
                f"contains quantized codes that differ from those in {self.labels[-1]}. "
                "Average the checkpoints before quantizing them"
            )
            raise self._create_error("quantized_mismatch", index, name, problem, self._suggest_newest())
        return index is not None

    def _average_integers(self, rows: Sequence[Array], out: Array, name: str) -> None:
        if not arithmetic.average_integers(rows, self.weights.unscaled, out):
            problem = f"overflows {self.output_dtype} when it is averaged with negative weights"
            raise self._create_error("overflow", -1, name, problem, self._suggest_newest())

    def _average_floats(self, rows: Sequence[Array], out: Array, name: str, kernel: Kernel | None) -> None:
        input_dtypes, output_dtype = self.input_dtypes, self.output_dtype
        if output_dtype in COMPLEX_COMPONENT_DTYPES:
            input_dtypes = tuple(COMPLEX_COMPONENT_DTYPES[dtype] for dtype in input_dtypes)
            output_dtype = COMPLEX_COMPONENT_DTYPES[output_dtype]
            rows = [row.view(STORAGE_DTYPES[dtype]) for row, dtype in zip(rows, input_dtypes, strict=True)]
            out = out.view(STORAGE_DTYPES[output_dtype])
        if kernel and kernel(rows, input_dtypes, self.weights, output_dtype, out):
            return
        is_finite = arithmetic.average_floats(rows, input_dtypes, self.weights, output_dtype, out)
        if is_finite or self.allow_nonfinite:
            return
        if diagnosis := arithmetic.diagnose_nonfinite(rows, input_dtypes, output_dtype, out):
            index, cause = diagnosis
            problem = {
                "nan_value": "contains NaN. Omit this checkpoint",
                "infinite_value": "contains an infinity that not every input shares. Omit this checkpoint",
                "overflow": f"overflows {self.output_dtype} when it is averaged",
            }[cause]
            suggestions = self._suggest_wider_dtype(rows) if cause == "overflow" else []
            suggestions.append(Suggestion("write non-finite values", allow_nonfinite=True))
            raise self._create_error(cause, index, name, problem, suggestions)

    def _suggest_newest(self) -> list[Suggestion]:
        if self.output_dtype not in INTEGER_ITEMSIZES:
            return []
        return [Suggestion("copy integer tensors from the newest input", integers="newest")]

    def _suggest_wider_dtype(self, rows: Sequence[Array]) -> list[Suggestion]:
        for dtype in () if self.output_dtype in COMPLEX_COMPONENT_DTYPES else ("float32", "float64"):
            out = np.empty(rows[0].size, dtype)
            if arithmetic.average_floats(rows, self.input_dtypes, self.weights, dtype, out):
                return [Suggestion("use a wider dtype", dtype=dtype)]
        return []

    def _create_error(
        self, code: str, input_index: int, name: str, problem: str, suggestions: list[Suggestion]
    ) -> NumericError:
        path = self.labels[input_index]
        message = f"Tensor {name!r} in {path} {problem}."
        return NumericError(message, code=code, suggestions=suggestions, path=path, tensor=name)


def _are_identical(left: Array, right: Array) -> bool:
    """Compare floats bytewise, because quantized codes that are stored as floats may be NaN patterns."""
    if left.dtype != right.dtype:
        return np.array_equal(left, right)
    return np.array_equal(left.view(np.uint8), right.view(np.uint8))


class AveragedTensor(Tensor):
    """The result of an operation on one tensor of each input. Only the engine can compute its values."""

    __slots__ = ("inputs", "name", "operation", "tie_key")

    def __init__(
        self, name: str, inputs: Sequence[Tensor], operation: MergeOperation, origin: Any, tie_key: Hashable
    ) -> None:
        super().__init__(operation.output_dtype, inputs[-1].shape, origin)
        self.name, self.inputs, self.operation, self.tie_key = name, inputs, operation, tie_key

    @property
    def identity(self) -> Hashable:
        return self.tie_key

    def to_storage_order(self) -> tuple[Tensor, Shape | None]:
        if self.inputs[-1].strides is None:
            return self, None
        inputs, orders = zip(*(tensor.to_storage_order() for tensor in self.inputs), strict=True)
        if len(set(orders)) > 1 or orders[0] is None:
            return self, None
        return AveragedTensor(self.name, inputs, self.operation, self.origin, self.tie_key), orders[0]
