"""Two vector operations for the sweep, on 16 donors at once.

numba has no way to turn a comparison into a bit mask, so these are written in LLVM's portable
vector types. LLVM picks the instructions that the processor has.
"""

from typing import Any

from llvmlite import ir
from numba import extending, types

LANES = 16

intrinsic: Any = extending.intrinsic  # callers leave out the first argument


def _lanes_at(context: Any, builder: Any, array_type: Any, array: Any, index: Any) -> Any:
    data = context.make_array(array_type)(context, builder, array).data
    vector = ir.VectorType(context.get_data_type(array_type.dtype), LANES)
    return builder.bitcast(builder.gep(data, [index]), vector.as_pointer())


def _in_every_lane(builder: Any, value: Any) -> Any:
    empty, int32 = ir.VectorType(value.type, LANES)(ir.Undefined), ir.IntType(32)
    first = builder.insert_element(empty, value, int32(0))
    return builder.shuffle_vector(first, empty, ir.VectorType(int32, LANES)([0] * LANES))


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
