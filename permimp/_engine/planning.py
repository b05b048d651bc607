"""How to do a job: in which mode, and cut into which tasks.

Where a cut could change the order of a sum, it does not depend on the number of workers. So the
numbers are the same to the last bit at any ``n_jobs``.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

from permimp._algorithms import Algorithm
from permimp._inference.standard_errors import Evidence
from permimp._scoring.tallies.base import TallySpec
from permimp._utils.arrays import LINE, Array, slices
from permimp._utils.compiler_check import compiler_problem
from permimp._utils.memory import Share, items_per_chunk
from permimp.samplers._draws import Draws, EveryDonor

_BYTES_PER_ROW = 96  # for y, the outputs, the positions and the sums of one group
_DONOR_BYTES = 4
_STREAM_REPEATS = 3  # a stream of donors takes the room of so many repeats
_SUM_BYTES = 12  # a row's running sum for one group, and half as much again while it is finished
_MOST_TASKS = 32
_MOST_SPANS = 8
_LEAST_SPAN = 512  # rows
_MOST_PREDICTIONS = 10**9
_WORTH_COMPILING = 1e7  # predictions


@dataclass(frozen=True, kw_only=True)
class Job:
    """Each group takes its values from the donors, and the tallies sum what the outputs do."""

    algorithm: Algorithm
    tallies: Sequence[TallySpec]
    groups: Sequence[Array]
    draws: Draws
    rows: Array | None = None  # of the algorithm's table, if not all of them take part
    evidence: Evidence | None = None  # if standard errors are wanted
    per_row: bool = False
    sums_per_row: int = 1  # that a tally keeps for each group, such as one for each class
    cure: str = ""  # ends the error if there are too many pairs of row and donor

    @property
    def n_rows(self) -> int:
        return self.algorithm.request.table.n_rows if self.rows is None else len(self.rows)

    @property
    def meets_every_donor(self) -> bool:
        return isinstance(self.draws, EveryDonor)

    @property
    def n_repeats(self) -> int:
        """How many donors each row meets in each group."""
        return self.n_rows if self.meets_every_donor else self.draws.n_repeats

    @property
    def n_predictions(self) -> int:
        return self.n_rows * len(self.groups) * self.n_repeats


class Mode(Enum):
    """What a task hands to its tallies."""

    SHUFFLED_OUTPUTS = auto()  # the outputs of each repeat
    PAIRED_OUTPUTS = auto()  # the outputs of each row with each distinct donor
    TERMS = auto()  # no outputs, but what each group adds to an additive model's sum


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Each pair of a chunk and a span is one task."""

    mode: Mode
    chunks: list[range]  # of the groups
    spans: list[slice]  # of the rows
    repeats_at_once: int
    compiled: bool  # the tallies may use the compiler


def with_listed_draws(job: Job) -> Job:
    """Draw the donors once for all tasks, if there is room for them."""
    most_repeats = _per_chunk(job, _DONOR_BYTES * job.n_rows, Share.DONORS)
    return replace(job, draws=job.draws.kept(most_repeats + _STREAM_REPEATS))


def make_plan(job: Job, n_workers: int) -> Plan:
    large = job.n_predictions > _WORTH_COMPILING
    compiled = job.algorithm.hints.compiled or (large and compiler_problem() is None)
    mode = _choose_mode(job, compiled)
    if job.meets_every_donor or job.draws.is_all_pairs:
        _check_pairs(job, mode)

    # A task holds this much for each of its groups and each repeat that is under way.
    needs_all_rows = any(spec.tally.needs_all_rows for spec in job.tallies)
    held_bytes = job.n_rows * job.algorithm.output_bytes if needs_all_rows else 0
    if not job.draws.shared:
        held_bytes += 2 * _DONOR_BYTES * job.n_rows
    repeat_bytes = max(held_bytes, _DONOR_BYTES * job.n_rows)
    repeats_at_once = min(job.n_repeats, _per_chunk(job, repeat_bytes, Share.DONORS))

    n_spans = 1 if needs_all_rows else _count_spans(job)
    sum_bytes = _SUM_BYTES * job.n_rows * (job.sums_per_row + job.per_row) * len(job.tallies)
    most_groups = _per_chunk(job, max(sum_bytes, held_bytes * repeats_at_once), Share.TASK)
    n_groups = len(job.groups)
    n_chunks = max(_count_chunks(job, n_spans, n_workers), math.ceil(n_groups / most_groups))
    size = math.ceil(n_groups / n_chunks)
    if mode is Mode.TERMS:  # compiled code takes LINE groups at once
        size = min(LINE * math.ceil(size / LINE), most_groups)
    return Plan(
        mode=mode,
        chunks=[range(chunk.start, chunk.stop) for chunk in slices(n_groups, size)],
        spans=list(slices(job.n_rows, math.ceil(job.n_rows / n_spans))),
        repeats_at_once=repeats_at_once,
        compiled=compiled,
    )


def _choose_mode(job: Job, compiled: bool) -> Mode:
    if _can_use_terms(job, compiled):
        return Mode.TERMS
    return Mode.PAIRED_OUTPUTS if job.meets_every_donor else Mode.SHUFFLED_OUTPUTS


def _can_use_terms(job: Job, compiled: bool) -> bool:
    additive = job.algorithm.hints.additive
    if additive is None or job.rows is not None:
        return False
    if not all(spec.tally.takes_terms(spec.subject, additive) for spec in job.tallies):
        return False
    if job.meets_every_donor:
        return additive.plain or job.n_predictions > _WORTH_COMPILING
    plain_shuffles = job.draws.shared and job.draws.units(0) is None and not job.per_row
    return plain_shuffles and compiled


def _count_spans(job: Job) -> int:
    """Divide the rows only if the donors are listed. Else each span would draw them all again."""
    has_donors = job.meets_every_donor or job.draws.listed is not None
    if not (job.algorithm.hints.by_rows and has_donors):
        return 1
    most = min(max(job.n_rows // _LEAST_SPAN, 1), _MOST_SPANS)
    return 2 ** int(math.log2(most))


def _count_chunks(job: Job, n_spans: int, n_workers: int) -> int:
    hints = job.algorithm.hints
    n_chunks = min(_MOST_TASKS, job.n_predictions // hints.grain)
    if not hints.by_rows:
        return n_chunks
    # Each chunk walks the rows again, so there are only as many as the workers need.
    if hints.rounds_by_batch:
        return min(n_chunks, math.ceil(_MOST_SPANS / n_spans))
    return 1 if n_workers == 1 else math.ceil(2 * n_workers / n_spans)


def _per_chunk(job: Job, item_bytes: float, share: Share, copies: int = 1) -> int:
    """Count the items that fit in a share of the budget plus some ``copies`` of X.

    We may use two copies of X in all. Counting them keeps the number of tasks from growing with
    the number of rows. What is held for each row anyway comes off first.
    """
    x_bytes = job.algorithm.request.table.n_bytes
    spare = min(copies * x_bytes, 2 * x_bytes - _BYTES_PER_ROW * job.n_rows)
    return items_per_chunk(item_bytes, share, spare)


def _check_pairs(job: Job, mode: Mode) -> None:
    """Refuse all pairs of row and donor where they have no meaning, or would take too long."""
    algorithm = job.algorithm
    if algorithm.mismatch == "mixing":
        raise ValueError(
            "All pairs of row and donor have no meaning for this model, since its output for "
            f"a row depends on the other rows. {job.cure}"
        )
    count = job.n_predictions
    if job.meets_every_donor and count > _MOST_PREDICTIONS:
        if algorithm.hints.cheap_pairs or mode is Mode.TERMS:
            return
        n_distinct = sum(int(algorithm.donor_codes(group).max()) + 1 for group in job.groups)
        count = job.n_rows * n_distinct
    if count > _MOST_PREDICTIONS:
        raise ValueError(
            f"All pairs of row and donor would take {count:,} predictions, and the limit is "
            f"{_MOST_PREDICTIONS:,}. {job.cure}"
        )
