"""Builds and compiles LLVM vector code for the host CPU.

It uses llvmlite directly, which starts in a tenth of the time that numba takes and writes no cache.
"""

import ctypes
import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import binding, ir

from averager.dtypes import FLOAT_FORMATS

_DEFAULT_LANES = 8
_PREFETCH_DISTANCE_BYTES = 512
I8, I16, I32, I64 = map(ir.IntType, (8, 16, 32, 64))
F16, F32, F64 = ir.HalfType(), ir.FloatType(), ir.DoubleType()
_NATIVE_TYPES = {"float32": F32, "float64": F64}
_C_TYPES: dict[Any, Any] = {I64: ctypes.c_int64, F64: ctypes.c_double}

binding.initialize_native_target()
binding.initialize_native_asmprinter()
binding.check_jit_execution()  # raises OSError if the system forbids executable memory
_CPU_FEATURES = binding.get_host_cpu_features()
_HAS_FLOAT16 = _CPU_FEATURES.get("f16c") or binding.get_process_triple().startswith(("arm64", "aarch64"))
SUPPORTED_DTYPES = FLOAT_FORMATS.keys() - {"float8_e8m0fnu"} if _HAS_FLOAT16 else {"bfloat16", *_NATIVE_TYPES}
_compile_lock = threading.Lock()


class VectorBuilder(ir.IRBuilder):  # type: ignore[misc]
    """Emits instructions that process `lanes` elements at a time."""

    lanes = _DEFAULT_LANES

    def get_vector_type(self, element_type: Any) -> Any:
        return ir.VectorType(element_type, self.lanes)

    def broadcast(self, value: Any, element_type: Any = F64) -> Any:
        """Return a vector with `value`, a Python number or an IR scalar, in every lane."""
        scalar = element_type(value) if isinstance(value, int | float) else value
        vector = self.insert_element(self.get_vector_type(element_type)(ir.Undefined), scalar, I32(0))
        return self.shuffle_vector(vector, vector, self.get_vector_type(I32)(None))

    def get_pointer(self, address: Any, index: Any, itemsize: int, pointee_type: Any) -> Any:
        return self.inttoptr(self.add(address, self.mul(index, I64(itemsize))), pointee_type.as_pointer())

    def prefetch(self, address: Any, index: Any, itemsize: int) -> None:
        """Prefetch ahead of `index`, as the hardware follows only a few streams. Any address is safe."""
        pointer = self.get_pointer(self.add(address, I64(_PREFETCH_DISTANCE_BYTES)), index, itemsize, I8)
        signature = ir.FunctionType(ir.VoidType(), [pointer.type, I32, I32, I32])
        intrinsic = self.module.declare_intrinsic("llvm.prefetch", fnty=signature)
        self.call(intrinsic, [pointer, I32(0), I32(2), I32(1)])

    def load_floats(self, address: Any, index: Any, dtype: str) -> Any:
        """Load values of `dtype` as exact float64 values."""
        info, vector = FLOAT_FORMATS[dtype], self.get_vector_type
        stored_type = vector(_NATIVE_TYPES.get(dtype, ir.IntType(8 * info.itemsize)))
        values = self.load(self.get_pointer(address, index, info.itemsize, stored_type), align=1)
        if dtype == "bfloat16":
            bits = self.shl(self.zext(values, vector(I32)), self.broadcast(16, I32))
            values = self.bitcast(bits, vector(F32))
        elif dtype == "float16":
            values = self._decode_float16(values)
        elif info.itemsize == 1:
            values = self._decode_float8(values, dtype)
        return self.fpext(values, vector(F64))

    def _decode_float8(self, codes: Any, dtype: str) -> Any:
        """Decode a float8 as a float16 with fewer mantissa bits and another exponent bias."""
        info, int16 = FLOAT_FORMATS[dtype], functools.partial(self.broadcast, element_type=I16)
        codes, shift = self.sext(codes, self.get_vector_type(I16)), 10 - info.mantissa_bits
        bits = self.and_(self.shl(codes, int16(shift)), int16(-0x8000 | 0x7F << shift))
        if dtype != "float8_e5m2":  # which encodes NaN as float16 does
            mask, nan_code = (0xFF, 0x80) if dtype.endswith("uz") else (0x7F, 0x7F)
            is_nan = self.icmp_signed("==", self.and_(codes, int16(mask)), int16(nan_code))
            bits = self.select(is_nan, int16(-1), bits)
        return self.fmul(self._decode_float16(bits), self.broadcast(2.0 ** (info.min_exponent + 14), F32))

    def _decode_float16(self, bits: Any) -> Any:
        if self.lanes > 1:
            return self.fpext(self.bitcast(bits, self.get_vector_type(F16)), self.get_vector_type(F32))
        # For Arm, LLVM 20 (llvmlite 0.45 to 0.47) aborts the process on a vector of one float16.
        return self.broadcast(self.fpext(self.bitcast(self.extract_element(bits, I32(0)), F16), F32), F32)

    def store_floats(self, address: Any, index: Any, dtype: str, values: Any) -> Any:
        """Round float64 values once and store them. Return a mask of the lanes that may be non-finite."""
        info = FLOAT_FORMATS[dtype]
        if info.itemsize < 4:
            values = self._round_to_odd(values, info.mantissa_bits + 2)
        if info.itemsize < 8:
            values = self.fptrunc(values, self.get_vector_type(F32))
        if dtype == "bfloat16":
            stored = self._encode_bfloat16(values)
        elif dtype == "float16":
            stored = self._encode_float16(values)
        else:
            stored = self._encode_float8(values, dtype) if info.itemsize == 1 else values
        self.store(stored, self.get_pointer(address, index, info.itemsize, stored.type), align=1)
        int_type = I64 if info.itemsize == 8 else I32
        bits = self.bitcast(values, self.get_vector_type(int_type))
        magnitude = self.and_(bits, self.broadcast(2 ** (int_type.width - 1) - 1, int_type))
        max_magnitude = self.bitcast(self.broadcast(info.max_value, values.type.element), bits.type)
        return self.icmp_signed(">", magnitude, max_magnitude)

    def _round_to_odd(self, values: Any, mantissa_bits: int) -> Any:
        """Truncate to `mantissa_bits`, and set the last bit if the truncation was inexact.

        With two more bits than the output dtype has, the result rounds exactly as the original value does.
        It is also exact in float32, which has twice as many lanes in a register.
        """
        int64, low_mask = functools.partial(self.broadcast, element_type=I64), (1 << 52 - mantissa_bits) - 1
        bits = self.bitcast(values, self.get_vector_type(I64))
        sticky = self.add(self.and_(bits, int64(low_mask)), int64(low_mask))
        return self.bitcast(self.and_(self.or_(bits, sticky), int64(~low_mask)), values.type)

    def _encode_float16(self, values: Any) -> Any:
        if self.lanes > 1:
            return self.bitcast(self.fptrunc(values, self.get_vector_type(F16)), self.get_vector_type(I16))
        return self.broadcast(self.bitcast(self.fptrunc(self.extract_element(values, I32(0)), F16), I16), I16)

    def _encode_bfloat16(self, values: Any) -> Any:
        int32 = functools.partial(self.broadcast, element_type=I32)
        bits = self.bitcast(values, self.get_vector_type(I32))
        rounding_bias = self.add(self.and_(self.lshr(bits, int32(16)), int32(1)), int32(0x7FFF))
        return self.trunc(self.lshr(self.add(bits, rounding_bias), int32(16)), self.get_vector_type(I16))

    def _encode_float8(self, values: Any, dtype: str) -> Any:
        """Round by adding a power of two, as `arithmetic.encode_floats` does."""
        info, int32 = FLOAT_FORMATS[dtype], functools.partial(self.broadcast, element_type=I32)
        bits, dropped_bits = self.bitcast(values, self.get_vector_type(I32)), 23 - info.mantissa_bits
        magnitude, min_exponent = self.and_(bits, int32(2**31 - 1)), int32(127 + info.min_exponent << 23)
        exponent = self.and_(magnitude, int32(0xFF << 23))
        exponent = self.select(self.icmp_signed("<", exponent, min_exponent), min_exponent, exponent)
        addend = self.add(exponent, int32(dropped_bits << 23))
        rounded = self.fadd(self.bitcast(magnitude, values.type), self.bitcast(addend, values.type))
        mantissa = self.sub(self.bitcast(rounded, bits.type), addend)
        codes = self.add(mantissa, self.lshr(self.sub(exponent, min_exponent), int32(dropped_bits)))
        signed_codes = self.or_(codes, self.lshr(self.xor(bits, magnitude), int32(24)))
        if dtype.endswith("uz"):  # these dtypes have no negative zero
            signed_codes = self.select(self.icmp_signed("==", codes, int32(0)), codes, signed_codes)
        return self.trunc(signed_codes, self.get_vector_type(I8))

    @contextmanager
    def emit_loop(self, start: Any, stop: Any, step: int, carried: list[Any]) -> Iterator[Any]:
        """Emit `for index in range(start, stop, step)`. The body replaces the loop-`carried` values."""
        entry_block = self.block
        condition_block, body_block, exit_block = (self.append_basic_block() for _ in range(3))
        self.branch(condition_block)
        self.position_at_end(condition_block)
        initial_values = [start, *carried]
        index, *current_values = phis = [self.phi(value.type) for value in initial_values]
        self.cbranch(self.icmp_signed("<", index, stop), body_block, exit_block)
        self.position_at_end(body_block)
        carried[:] = current_values
        yield index
        next_values = [self.add(index, I64(step)), *carried]
        for phi, initial_value, next_value in zip(phis, initial_values, next_values, strict=True):
            phi.add_incoming(initial_value, entry_block)
            phi.add_incoming(next_value, self.block)
        self.branch(condition_block)
        self.position_at_end(exit_block)
        carried[:] = current_values

    def emit_vector_loop(
        self, size: Any, emit_body: Callable[[Any], Any], width: int = _DEFAULT_LANES
    ) -> Any:
        """Emit the body for vectors of `width` lanes, and again for the remaining single elements.

        Return an int64 that is non-zero if any lane was set in a mask that the body returned.
        """
        remainder_start, any_set = self.and_(size, I64(-width)), I64(0)
        for lanes, start, stop in ((width, I64(0), remainder_start), (1, remainder_start, size)):
            self.lanes = lanes
            masks = [ir.IntType(lanes)(0)]
            with self.emit_loop(start, stop, lanes, masks) as index:
                if (mask := emit_body(index)) is not None:
                    masks[0] = self.or_(masks[0], self.bitcast(mask, masks[0].type))
            any_set = self.or_(any_set, self.zext(masks[0], I64))
        return any_set


def create_builder(*argument_types: Any) -> VectorBuilder:
    """Return a builder at the start of a new function that returns an int64."""
    function = ir.Function(ir.Module(), ir.FunctionType(I64, argument_types), "kernel")
    return VectorBuilder(function.append_basic_block())


def compile_kernel(build: Callable[..., VectorBuilder], *variant: Any) -> Callable[..., int]:
    """Compile the function that `build(*variant)` emits, once. Calling the result releases the GIL."""
    with _compile_lock:
        return _compile_once(build, *variant)[0]


@functools.cache
def _compile_once(build: Callable[..., VectorBuilder], *variant: Any) -> tuple[Callable[..., int], object]:
    """Return the function, and the execution engine that owns its code."""
    builder = build(*variant)
    target = binding.Target.from_triple(binding.get_process_triple())
    machine = target.create_target_machine(binding.get_host_cpu_name(), _CPU_FEATURES.flatten(), jit=True)
    engine = binding.create_mcjit_compiler(binding.parse_assembly(str(builder.module)), machine)
    engine.finalize_object()
    signature = ctypes.CFUNCTYPE(ctypes.c_int64, *(_C_TYPES[each.type] for each in builder.function.args))
    return signature(engine.get_function_address("kernel")), engine
