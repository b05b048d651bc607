"""Operations on several numbers at once, for the kernels.

numba cannot turn a comparison into a bit mask, nor vectorise short loops, so these are written in
LLVM's portable vector types. LLVM picks the instructions that the processor has.
"""

from typing import Any

from llvmlite import ir
from numba import extending, types

from permimp._common import LANES

FEW_LANES = 4  # of float64, so that two such vectors share a cache line

intrinsic: Any = extending.intrinsic  # callers leave out the first argument


def _lanes_at(
    context: Any, builder: Any, array_type: Any, array: Any, index: Any, count: int = LANES
) -> Any:
    data = context.make_array(array_type)(context, builder, array).data
    vector = ir.VectorType(context.get_data_type(array_type.dtype), count)
    return builder.bitcast(builder.gep(data, [index]), vector.as_pointer())


def _in_every_lane(builder: Any, value: Any, count: int = LANES) -> Any:
    empty, int32 = ir.VectorType(value.type, count)(ir.Undefined), ir.IntType(32)
    first = builder.insert_element(empty, value, int32(0))
    return builder.shuffle_vector(first, empty, ir.VectorType(int32, count)([0] * count))


@intrinsic
def lanes_below(typing: Any, array: Any, start: Any, threshold: Any) -> Any:
    """Return a mask whose bit k is ``array[start + k] <= threshold``."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        values = builder.load(_lanes_at(context, builder, signature.args[0], *args[:2]), align=4)
        below = builder.fcmp_ordered("<=", values, _in_every_lane(builder, args[2]))
        return builder.zext(builder.bitcast(below, ir.IntType(LANES)), ir.IntType(64))

    return types.uint64(array, types.uint64, types.float32), generate


@intrinsic
def add_to_lanes(typing: Any, array: Any, start: Any, mask: Any, amount: Any) -> Any:
    """Do ``array[start + k] += amount`` for each of the low 16 bits k that is set in the mask."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = _lanes_at(context, builder, signature.args[0], *args[:2])
        values = builder.load(address, align=8)
        bits = builder.trunc(args[2], ir.IntType(LANES))
        chosen = builder.bitcast(bits, ir.VectorType(ir.IntType(1), LANES))
        raised = builder.fadd(values, _in_every_lane(builder, args[3]))
        builder.store(builder.select(chosen, raised, values), address, align=8)

    return types.void(array, types.uint64, types.uint64, types.float64), generate


@intrinsic
def add_squared_rise(
    typing: Any, cells: Any, places: Any, twice_error: Any, weight: Any, mass: Any
) -> Any:
    """Add up the weighted rise in a row's squared error, for ``FEW_LANES`` groups side by side.

    ``places`` are offsets into ``cells``: those of the row's and the donor's terms, and those of
    five sums. The rise is added to three, then its square, then its product with the mass.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        offsets = [builder.extract_value(args[1], k) for k in range(7)]
        array = context, builder, signature.args[0], args[0]
        own, given, *sums = (_lanes_at(*array, offset, FEW_LANES) for offset in offsets)
        twice_error, weight, mass = (_in_every_lane(builder, v, FEW_LANES) for v in args[2:])
        change = builder.fsub(builder.load(given, align=8), builder.load(own, align=8))
        rise = builder.fmul(builder.fmul(weight, change), builder.fadd(change, twice_error))
        amounts = rise, rise, rise, builder.fmul(rise, rise), builder.fmul(rise, mass)
        for total, amount in zip(sums, amounts, strict=True):
            builder.store(builder.fadd(builder.load(total, align=8), amount), total, align=8)

    return types.void(cells, places, types.float64, types.float64, types.float64), generate
