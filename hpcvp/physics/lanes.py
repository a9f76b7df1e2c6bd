"""Eight numbers at a time: a SIMD value type for Numba kernels.

Absorption lines span a few dozen samples, and on loops that short LLVM's automatic vectoriser spends most
of its time in scalar remainders. With ``Lanes`` a loop steps by ``WIDTH`` and uses ``+ - * /`` as usual;
LLVM maps that to whatever vectors the processor has. A load or store touches ``WIDTH`` elements with no
bounds check, so arrays that kernels walk come from ``padded``.
"""

# Compiled into kernels.
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

WIDTH = 8
Lanes = Any  # for annotations: the values exist only inside compiled code
_FAST = ("contract", "nsz")
_INT = ir.IntType(32)
_INTS = ir.VectorType(_INT, WIDTH)


def padded(shape: int | tuple[int, ...], dtype: type = np.float32) -> np.ndarray:
    """Zeros, with room along the last axis for loops that run past the end."""
    *outer, last = (shape,) if isinstance(shape, int) else shape
    return np.zeros((*outer, last + 2 * WIDTH), dtype)


class _LanesType(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(name=f"Lanes({dtype})")


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, ir.VectorType(manager.lookup(kind.dtype).get_value_type(), WIDTH))


_SINGLE, _DOUBLE = _LanesType(types.float32), _LanesType(types.float64)


def _as_lanes(context: Any, builder: Any, value: Any, kind: Any, lanes: Any) -> Any:
    """``value`` itself if it is a vector already, or else a copy of it in every lane."""
    if isinstance(kind, _LanesType):
        return value
    empty = ir.Constant(context.get_value_type(lanes), ir.Undefined)
    first = builder.insert_element(empty, context.cast(builder, value, kind, lanes.dtype), _INT(0))
    return builder.shuffle_vector(first, empty, ir.Constant(_INTS, None))


def _binary(functions: list[Any], emit: Callable[[Any, Any, Any], Any]) -> None:
    """Teach Numba ``functions`` for two vectors of one type, or for a vector and a number."""

    def result_type(left: Any, right: Any) -> Any:
        vectors = {kind for kind in (left, right) if isinstance(kind, _LanesType)}
        return vectors.pop() if len(vectors) == 1 else None

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pairs = zip(values, signature.args, strict=True)
        return emit(builder, *(_as_lanes(context, builder, *pair, signature.return_type) for pair in pairs))

    for function in functions:
        type_callable(function)(lambda context: result_type)
        for kinds in ((_LanesType, _LanesType), (_LanesType, types.Number), (types.Number, _LanesType)):
            lower_builtin(function, *kinds)(lower)


def _llvm(builder: Any, name: str, *values: Any) -> Any:
    vector = values[0].type
    suffix = f"v{WIDTH}{vector.element.intrinsic_name}"
    signature = ir.FunctionType(vector, [vector] * len(values))
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}.{suffix}"), values)


def least(left: Lanes, right: Lanes) -> Lanes:
    """The smaller of each pair (in kernels only)."""


def greatest(left: Lanes, right: Lanes) -> Lanes:
    """The larger of each pair (in kernels only)."""


def with_sign(size: Lanes, sign: Lanes) -> Lanes:
    """``copysign`` of each pair (in kernels only)."""


_binary([operator.add, operator.iadd], lambda builder, x, y: builder.fadd(x, y, flags=_FAST))
_binary([operator.sub, operator.isub], lambda builder, x, y: builder.fsub(x, y, flags=_FAST))
_binary([operator.mul, operator.imul], lambda builder, x, y: builder.fmul(x, y, flags=_FAST))
_binary([operator.truediv], lambda builder, x, y: builder.fdiv(x, y, flags=_FAST))
_binary([least], lambda builder, x, y: builder.select(builder.fcmp_ordered("<", x, y), x, y))
_binary([greatest], lambda builder, x, y: builder.select(builder.fcmp_ordered(">", x, y), x, y))
_binary([with_sign], lambda builder, x, y: _llvm(builder, "copysign", x, y))


def _address(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    array = signature.args[0]
    data = context.make_array(array)(context, builder, values[0]).data
    vector = context.get_value_type(_LanesType(array.dtype))
    return builder.bitcast(builder.gep(data, [values[1]]), vector.as_pointer())


@intrinsic
def load(typing: Any, array: Any, index: Any) -> Any:
    """``array.flat[index : index + WIDTH]`` of a contiguous array."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_address(context, builder, signature, values), align=1)

    return (_LanesType(array.dtype)(array, types.intp), emit) if array.layout == "C" else None


@intrinsic
def store(typing: Any, array: Any, index: Any, value: Any) -> Any:
    """``array.flat[index : index + WIDTH] = value``, for a vector or a number."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = _as_lanes(context, builder, values[2], value, _LanesType(array.dtype))
        builder.store(vector, _address(context, builder, signature, values), align=1)

    return (types.none(array, types.intp, value), emit) if array.layout == "C" else None


@intrinsic
def ramp(typing: Any) -> Any:
    """0, 1, ... WIDTH - 1 in float32."""
    return _SINGLE(), lambda context, *_: ir.Constant(context.get_value_type(_SINGLE), list(map(float, range(WIDTH))))


@intrinsic
def zeros(typing: Any) -> Any:
    """Zeros in float32."""
    return _SINGLE(), lambda context, *_: ir.Constant(context.get_value_type(_SINGLE), None)


@intrinsic
def widen(typing: Any, value: Any) -> Any:
    """float32 lanes as float64, for long sums."""
    return _DOUBLE(value), lambda context, builder, _, values: builder.fpext(values[0], context.get_value_type(_DOUBLE))


@intrinsic
def total(typing: Any, value: Any) -> Any:
    """The sum of the lanes, in a fixed order."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector, half = values[0], WIDTH // 2
        while half:
            low, high = (ir.Constant(ir.VectorType(_INT, half), list(range(at, at + half))) for at in (0, half))
            vector = builder.fadd(*(builder.shuffle_vector(vector, vector, part) for part in (low, high)))
            half //= 2
        return builder.extract_element(vector, _INT(0))

    return value.dtype(value), emit


@intrinsic
def leading(typing: Any, value: Any, count: Any) -> Any:
    """``value`` with all but its first ``count`` lanes set to zero: the ragged end of a loop."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        limit = _as_lanes(context, builder, values[1], types.intp, _LanesType(types.int32))
        keep = builder.icmp_signed("<", ir.Constant(_INTS, list(range(WIDTH))), limit)
        return builder.select(keep, values[0], ir.Constant(values[0].type, None))

    return value(value, types.intp), emit


@intrinsic
def where_positive(typing: Any, test: Any, value: Any) -> Any:
    """``value`` where ``test`` > 0, and zero elsewhere, NaN tests included."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        zero = ir.Constant(values[0].type, None)
        return builder.select(builder.fcmp_ordered(">", values[0], zero), values[1], zero)

    return value(test, value), emit


@intrinsic
def root(typing: Any, value: Any) -> Any:
    """Square roots."""
    return value(value), lambda context, builder, _, values: _llvm(builder, "sqrt", values[0])


@intrinsic
def nearest(typing: Any, value: Any) -> Any:
    """The nearest whole numbers."""
    return value(value), lambda context, builder, _, values: _llvm(builder, "rint", values[0])


@intrinsic
def power_of_two(typing: Any, exponent: Any) -> Any:
    """2**exponent for whole float32 exponents from -126 to 127, written straight into the exponent bits."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        biased = builder.add(builder.fptosi(values[0], _INTS), ir.Constant(_INTS, [127] * WIDTH))
        return builder.bitcast(builder.shl(biased, ir.Constant(_INTS, [23] * WIDTH)), values[0].type)

    return _SINGLE(exponent), emit
