"""The one loop: each task takes donors to the algorithm, and its outputs to the tallies."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from permimp._algorithms.base import Block
from permimp._engine.planning import Job, Mode, Plan, make_plan, with_listed_draws
from permimp._scoring.tallies.base import Scope, Tally
from permimp._utils.arrays import Array
from permimp._utils.workers import Workers, stop_if_cancelled


def run_job(job: Job, workers: Workers) -> list[Any]:
    """Return the outcome of each of the job's tallies."""
    job = with_listed_draws(job)
    plan = make_plan(job, workers.count)
    tasks = list(product(plan.chunks, plan.spans))
    work = partial(_run_task, job, plan)
    with closing(workers.map(work, tasks, threads=job.algorithm.hints.in_threads)) as done:
        by_chunk = [_collect(job, plan, chunk, done) for chunk in plan.chunks]
        next(done, None)  # lets joblib and the progress bar finish
    by_tally = zip(*by_chunk, strict=True)
    return [spec.tally.join(list(parts)) for spec, parts in zip(job.tallies, by_tally, strict=True)]


def _run_task(job: Job, plan: Plan, task: tuple[range, slice]) -> list[Any]:
    """Return each tally's outcome, or its running totals if the task has only some rows."""
    chunk, span = task
    groups = [job.groups[group] for group in chunk]
    # Compiled code takes 32-bit positions, which also leave more room on a tall table.
    dtype = np.int32 if job.algorithm.hints.compiled else np.intp
    rows = np.arange(span.start, span.stop, dtype=dtype) if job.rows is None else job.rows[span]
    tallies = _make_tallies(job, plan, chunk, span)

    if plan.mode is Mode.SHUFFLED_OUTPUTS:
        for donors in _start_repeats(job, plan, tallies):
            _add_blocks(tallies, job.algorithm.blocks(groups, rows, donors))
    elif plan.mode is Mode.PAIRED_OUTPUTS:
        _add_blocks(tallies, job.algorithm.pairs(groups, rows, tallies[0].scope.donor_codes))
    else:
        _add_terms(job, plan, tallies, job.algorithm.terms(groups))

    return [tally.finish() if len(plan.spans) == 1 else tally.totals for tally in tallies]


def _make_tallies(job: Job, plan: Plan, chunk: range, span: slice) -> list[Tally]:
    donor_codes = []
    if plan.mode is Mode.PAIRED_OUTPUTS:
        donor_codes = [job.algorithm.donor_codes(job.groups[group]) for group in chunk]
    scope = Scope(
        groups=chunk,
        span=span,
        draws=job.draws,
        donor_codes=donor_codes,
        evidence=job.evidence,
        per_row=job.per_row,
        compiled=plan.compiled,
        x_bytes=job.algorithm.request.table.n_bytes,
    )
    return [spec.tally(spec.subject, scope) for spec in job.tallies]


def _start_repeats(job: Job, plan: Plan, tallies: list[Tally]) -> Iterator[Array]:
    """Yield the donors of each run of repeats, after telling the tallies of them."""
    scope = tallies[0].scope
    for repeats, all_donors in job.draws.chunks(scope.groups, plan.repeats_at_once):
        stop_if_cancelled()
        donors = all_donors[..., scope.span]
        for tally in tallies:
            tally.start(repeats, donors)
        yield donors


def _add_blocks(tallies: list[Tally], blocks: Iterable[Block]) -> None:
    for block in blocks:
        stop_if_cancelled()
        for tally in tallies:
            tally.add(block)
        del block  # to make room for the next


def _add_terms(job: Job, plan: Plan, tallies: list[Tally], terms: Array) -> None:
    additive = job.algorithm.hints.additive
    assert additive is not None
    # All pairs need no donors, so they take the terms once.
    for _ in range(1) if job.meets_every_donor else _start_repeats(job, plan, tallies):
        for tally in tallies:
            tally.add_terms(terms, additive)


def _collect(job: Job, plan: Plan, chunk: range, done: Iterator[list[Any]]) -> list[Any]:
    """Take a chunk's tasks from those that are done, and return each tally's outcome."""
    if len(plan.spans) == 1:
        return next(done)
    tallies = _make_tallies(job, plan, chunk, slice(0, 0))
    for _ in plan.spans:
        for tally, totals in zip(tallies, next(done), strict=True):
            tally.merge(totals)
    return [tally.finish() for tally in tallies]
