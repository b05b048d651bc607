"""The memory that a worker may use, and how it is shared out."""

from enum import IntEnum

from sklearn import get_config

_MOST_MIB = 256


class Share(IntEnum):
    """Each use of memory gets the budget divided by its number here.

    Several uses are alive at once, so together they must stay below the whole.
    """

    TASK = 3  # what a task keeps until it ends, such as its running sums
    DONORS = 4  # the donors of all the repeats that run together
    MEMBER_OUTPUTS = 6  # the outputs of a wrapper's members, before they are combined
    RECALL = 7  # the outputs that the rounds of ``tol`` keep
    BUFFER = 8  # the working room of one step
    BLOCK = 16  # one block of outputs, of which the scoring makes a few copies
    BATCH = 32  # an input that a model or a long formula copies many times
    CACHE = 256  # a piece that should stay in the processor's cache
    SMALL_CACHE = 1024  # the same, where several such pieces are in use


def budget() -> int:
    """Return the bytes that one worker may use, besides copies of X."""
    return int(min(_MOST_MIB, get_config()["working_memory"]) * 2**20)


def items_per_chunk(item_bytes: float, share: Share, extra: int = 0) -> int:
    """Return how many items fit in a share of the budget plus ``extra``, and at least one."""
    return max(1, int((budget() + extra) / share / max(item_bytes, 1)))
