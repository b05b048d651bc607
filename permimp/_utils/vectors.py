"""Operations on several numbers at once, for compiled code.

numba cannot turn a comparison into a bit mask, nor vectorise short loops, so these are written in
LLVM's portable vector types. LLVM picks the instructions that the processor has. Each number in a
vector is called a *lane*.

An *intrinsic* gets the types of its arguments. It returns its signature, and a function that
generates its code from the arguments themselves. Callers leave out the first argument.
"""

from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

from permimp._utils.arrays import LANES, LINE

intrinsic: Any = extending.intrinsic

QUAD = 4  # lanes of float64 in a usual register

_MASK_BITS = 64
_ROWS_AHEAD = 8
_BIT = ir.IntType(1)
_INT32 = ir.IntType(32)
# An array's start is only known to be aligned to the size of one item.
_FLOAT32_BYTES = 4
_FLOAT64_BYTES = 8


def _open(context: Any, builder: Any, array_type: Any, array: Any) -> Any:
    """Return a pointer to the first item of an array."""
    return context.make_array(array_type)(context, builder, array).data


def _lanes_at(builder: Any, data: Any, index: Any, count: int) -> Any:
    """Return a pointer to ``count`` items from ``index``, as one vector."""
    vector = ir.VectorType(data.type.pointee, count)
    return builder.bitcast(builder.gep(data, [index]), vector.as_pointer())


def _prefetch(builder: Any, pointer: Any) -> None:
    """Start to bring a line into the cache, without waiting for it."""
    address = builder.bitcast(pointer, cgutils.voidptr_t)
    kind = ir.FunctionType(ir.VoidType(), [address.type, _INT32, _INT32, _INT32])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    for_writing, into_nearest_cache, is_data = _INT32(1), _INT32(3), _INT32(1)
    builder.call(function, [address, for_writing, into_nearest_cache, is_data])


def _in_every_lane(builder: Any, value: Any, count: int) -> Any:
    empty = ir.VectorType(value.type, count)(ir.Undefined)
    first = builder.insert_element(empty, value, _INT32(0))
    return builder.shuffle_vector(first, empty, ir.VectorType(_INT32, count)([0] * count))


def _are_below(builder: Any, data: Any, start: Any, threshold: Any, count: int) -> Any:
    values = builder.load(_lanes_at(builder, data, start, count), align=_FLOAT32_BYTES)
    return builder.fcmp_ordered("<=", values, _in_every_lane(builder, threshold, count))


@intrinsic
def lanes_below(typing: Any, array: Any, start: Any, threshold: Any) -> Any:
    """Return a mask whose bit k is ``array[start + k] <= threshold``."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        array, start, threshold = args
        data = _open(context, builder, signature.args[0], array)
        below = _are_below(builder, data, start, threshold, LANES)
        return builder.zext(builder.bitcast(below, ir.IntType(LANES)), ir.IntType(_MASK_BITS))

    return types.uint64(array, types.uint64, types.float32), generate


@intrinsic
def add_to_lanes(typing: Any, array: Any, start: Any, count: Any, mask: Any, amount: Any) -> Any:
    """Do ``array[start + k] += amount`` for each k below ``count`` whose bit is set in the mask.

    ``count`` is a multiple of ``QUAD``.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        array, start, count, mask, amount = args
        data = _open(context, builder, signature.args[0], array)
        amounts = _in_every_lane(builder, amount, QUAD)
        with cgutils.for_range_slice(builder, count.type(0), count, count.type(QUAD)) as (k, _):
            address = _lanes_at(builder, data, builder.add(start, k), QUAD)
            bits = builder.trunc(builder.lshr(mask, k), ir.IntType(QUAD))
            chosen = builder.bitcast(bits, ir.VectorType(_BIT, QUAD))
            added = builder.select(chosen, amounts, amounts.type(None))
            raised = builder.fadd(builder.load(address, align=_FLOAT64_BYTES), added)
            builder.store(raised, address, align=_FLOAT64_BYTES)

    index = types.uint64
    return types.void(array, index, index, index, types.float64), generate


@intrinsic
def choose_bytes(
    typing: Any, table: Any, to: Any, low: Any, high: Any, array: Any, start: Any, threshold: Any
) -> Any:
    """For each k below 64, copy ``table[low + k]`` or ``table[high + k]`` to ``table[to + k]``.

    The first is taken if ``array[start + k] <= threshold``. Return these outcomes as a mask.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        table, to, low, high, array, start, threshold = args
        table_type, *_, array_type, _, _ = signature.args
        table_data = _open(context, builder, table_type, table)
        array_data = _open(context, builder, array_type, array)
        below = _are_below(builder, array_data, start, threshold, _MASK_BITS)
        if_low = builder.load(_lanes_at(builder, table_data, low, _MASK_BITS), align=1)
        if_high = builder.load(_lanes_at(builder, table_data, high, _MASK_BITS), align=1)
        target = _lanes_at(builder, table_data, to, _MASK_BITS)
        builder.store(builder.select(below, if_low, if_high), target, align=1)
        return builder.bitcast(below, ir.IntType(_MASK_BITS))

    index = types.uint64
    return types.uint64(table, index, index, index, array, index, types.float32), generate


@intrinsic
def lowest_bit(typing: Any, mask: Any) -> Any:
    """Return the position of the lowest bit that is set, in a mask that is not 0."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        is_never_zero = _BIT(1)
        return builder.cttz(args[0], is_never_zero)

    return types.uint64(types.uint64), generate


@intrinsic
def add_squared_rises_of_row(
    typing: Any, lines: Any, places: Any, donors: Any, twice_error: Any, weight: Any, mass: Any
) -> Any:
    """Add up one row's weighted rises in squared error, for ``LINE`` groups side by side.

    If a donor changes the prediction by c, the squared error rises by c * (c + twice_error).
    ``lines`` is a list of pairs of lines, laid out as ``add_squared_rises`` says. ``places`` are
    the positions in that list of the row, of the first repeat and of the last pair.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        lines, places, donors, *numbers = args
        lines_type, _, donors_type, *_ = signature.args
        line_data = _open(context, builder, lines_type, lines)
        donor_data = _open(context, builder, donors_type, donors)
        row, first_repeat, last = cgutils.unpack_tuple(builder, places)
        twice_error, weight, mass = (_in_every_lane(builder, number, LINE) for number in numbers)

        def first_line(pair: Any) -> Any:
            return _lanes_at(builder, line_data, builder.mul(pair, pair.type(2 * LINE)), LINE)

        def second_line(pair: Any) -> Any:
            return builder.gep(first_line(pair), [_INT32(1)])

        def load(line: Any) -> Any:
            return builder.load(line, align=_FLOAT64_BYTES)

        def add(line: Any, amount: Any) -> None:
            builder.store(builder.fadd(load(line), amount), line, align=_FLOAT64_BYTES)

        own = load(first_line(row))
        zeros = own.type(None)
        total = cgutils.alloca_once_value(builder, zeros)
        squares = cgutils.alloca_once_value(builder, zeros)
        n_repeats = builder.sub(last, first_repeat)
        has_later = builder.icmp_signed("<", builder.add(row, row.type(_ROWS_AHEAD)), first_repeat)
        ahead = builder.select(
            has_later, builder.mul(n_repeats, row.type(_ROWS_AHEAD)), row.type(0)
        )
        with cgutils.for_range(builder, n_repeats) as repeat:
            at = builder.add(builder.mul(row, n_repeats), repeat.index)
            donor = builder.zext(builder.load(builder.gep(donor_data, [at])), row.type)
            # On a tall table, the lines of a later row's donor must be fetched from memory by then.
            later = builder.add(at, ahead)
            later_donor = builder.zext(builder.load(builder.gep(donor_data, [later])), row.type)
            _prefetch(builder, first_line(later_donor))
            _prefetch(builder, second_line(later_donor))
            change = builder.fsub(load(first_line(donor)), own)
            rise = builder.fmul(builder.fmul(weight, change), builder.fadd(change, twice_error))
            add(second_line(donor), rise)  # the donor's influence
            add(first_line(builder.add(first_repeat, repeat.index)), rise)  # the repeat's drop
            add(total, rise)
            add(squares, builder.fmul(rise, rise))
        add(second_line(row), load(total))  # the row's influence
        add(first_line(last), load(squares))
        add(second_line(last), builder.fmul(load(total), mass))

    drawn = types.Array(types.int32, 2, "C")  # rows × repeats
    return types.void(lines, places, drawn, types.float64, types.float64, types.float64), generate
