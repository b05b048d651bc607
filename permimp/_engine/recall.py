"""What the rounds of ``tol`` and ``max_time`` keep, so that nothing is predicted twice.

Each sample is the last one plus a *layer* of further rows, and rows take their donors from their
own layer. So a row has the same donors in every sample, and its earlier outputs still hold.

Outputs are kept in the order in which the rows were drawn, so a smaller sample is the start of a
larger one. What does not fit in memory is predicted again, which changes no number.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from permimp._algorithms.base import Algorithm, Block, Hints
from permimp._engine.loop import run_job
from permimp._engine.planning import Job
from permimp._scoring.tallies.base import TallySpec
from permimp._scoring.tallies.outputs import AllOutputs, Watched
from permimp._utils.arrays import Array, Outputs
from permimp._utils.memory import Share, items_per_chunk
from permimp._utils.workers import Workers
from permimp.samplers._draws import Draws, Listed


class Recall:
    """The outputs of earlier rounds. ``ends`` are those of the layers, in the ``order`` of rows."""

    def __init__(self, order: Array, ends: Sequence[int], seed: int) -> None:
        self._order = order
        self._ends = ends
        self._seed = seed
        self._own: Outputs = {}  # the model's, without a shuffle
        self._shuffled: dict[bytes, Outputs] = {}  # by a group's columns, as repeats × rows
        self._algorithm = ""  # that computed those
        self._room = 0  # for so many of them
        # For the present sample: when each row was drawn, and where each drawn row is in it.
        self._turns = self._places = np.arange(0)

    def take_sample(self, n_rows: int) -> Array:
        """Return the rows of the next round, in ascending order."""
        drawn = self._order[:n_rows]
        self._turns = np.argsort(drawn)
        self._places = np.empty_like(self._turns)
        self._places[self._turns] = np.arange(n_rows)
        return drawn[self._turns]

    def keep_only(self, groups: Sequence[Array]) -> None:
        keys = {columns.tobytes() for columns in groups}
        self._shuffled = {key: kept for key, kept in self._shuffled.items() if key in keys}

    def draws(self, n_repeats: int) -> Draws:
        ends = [end for end in self._ends if end <= len(self._places)]
        layers = [self._places[start:stop] for start, stop in pairwise([0, *ends])]
        return _WithinLayers(layers, n_repeats, self._seed)

    @property
    def _n_known(self) -> int:
        return min(map(len, self._own.values()), default=0)

    @property
    def has_new_rows(self) -> bool:
        return self._n_known < len(self._places)

    def own_outputs(self, predict: Callable[[Array], Outputs]) -> Outputs:
        """Return the model's outputs on the sample, and ``predict`` only the new rows."""
        if self.has_new_rows:
            new = predict(self._places[self._n_known :])
            self._own = _joined(self._own, new, axis=0)
        return {method: outputs[self._turns] for method, outputs in self._own.items()}

    def complete(self, job: Job, workers: Workers) -> Job:
        """Predict what is new in a job on the sample, and return one that only looks it up."""
        if self._algorithm != job.algorithm.name:  # the other may have failed a check
            self._algorithm = job.algorithm.name
            self._shuffled = {}
        self._room = _room_for_outputs(job.algorithm)
        # Nothing is kept of the first round, since most groups need no other.
        is_first = job.n_rows == self._ends[0] and job.n_repeats == 1
        if is_first or job.draws.listed is None or not self._has_room_for(job):
            return job
        donors = job.draws.listed[..., self._places]

        by_shape: dict[tuple[int, int], dict[bytes, Array]] = {}
        for columns in job.groups:
            key = columns.tobytes()
            by_shape.setdefault(self._shape(key), {})[key] = columns
        for (n_repeats, n_rows), groups in by_shape.items():
            # Repeats are added only once a group has all the rows.
            if n_rows < job.n_rows:
                n_repeats = 1
                self._add(job, workers, groups, donors[:, :1, n_rows:], axis=1)
            if n_repeats < job.n_repeats:
                self._add(job, workers, groups, donors[:, n_repeats:], axis=0)
        return replace(job, algorithm=_Recalled(job, self._shuffled, self._turns))

    def _shape(self, key: bytes) -> tuple[int, int]:
        """Count the repeats and the rows that are kept of a group."""
        for outputs in self._shuffled.get(key, {}).values():
            return outputs.shape[0], outputs.shape[1]
        return 0, 0

    def count_kept(self, groups: Sequence[Array], n_more: float) -> Array:
        """Count each group's outputs, if there is room to keep so many more with them."""
        counts = np.array([math.prod(self._shape(columns.tobytes())) for columns in groups])
        return counts * (counts.sum() + n_more <= self._room)

    def _has_room_for(self, job: Job) -> bool:
        others = self._shuffled.keys() - {columns.tobytes() for columns in job.groups}
        return job.n_predictions + sum(math.prod(self._shape(key)) for key in others) <= self._room

    def _add(
        self, job: Job, workers: Workers, groups: dict[bytes, Array], donors: Array, axis: int
    ) -> None:
        """Predict the last rows of the sample, which have these donors."""
        rows = self._places[job.n_rows - donors.shape[2] :]
        unshuffled = job.algorithm.baseline(rows)
        watched = [Watched(method, own, dtype=own.dtype) for method, own in unshuffled.items()]
        new_part = Job(
            algorithm=job.algorithm,
            tallies=[TallySpec(AllOutputs, subject) for subject in watched],
            groups=list(groups.values()),
            draws=Listed(donors),
            rows=rows,
        )
        found = dict(zip(unshuffled, run_job(new_part, workers), strict=True))
        for k, key in enumerate(groups):
            new = {m: found[m][k].reshape(-1, *own.shape).copy() for m, own in unshuffled.items()}
            self._shuffled[key] = _joined(self._shuffled.get(key, {}), new, axis)


def _room_for_outputs(algorithm: Algorithm) -> int:
    """Additive terms cost less than looking up, and "brute" must stay the plain reference."""
    if algorithm.hints.additive or algorithm.name == "brute":
        return 0
    return items_per_chunk(algorithm.output_bytes, Share.RECALL, algorithm.request.table.n_bytes)


def _joined(old: Outputs, new: Outputs, axis: int) -> Outputs:
    return {m: np.concatenate([old[m], new[m]], axis) for m in new} if old else new


class _WithinLayers(Draws):
    """Each layer is shuffled on its own, in a way that does not depend on the later ones."""

    def __init__(self, layers: list[Array], n_repeats: int, seed: int) -> None:
        self.n_rows = sum(map(len, layers))
        self.n_repeats = n_repeats
        self._layers = layers
        self._seed = seed

    def stream(self, group: int) -> Iterator[Array]:
        for repeat in range(self.n_repeats):
            rng = np.random.default_rng([self._seed, repeat])
            donors = np.empty(self.n_rows, dtype=np.int32)
            for rows in self._layers:
                donors[rows] = rng.permutation(rows)
            yield donors


class _Recalled(Algorithm):
    """Serves one job, all of whose outputs are kept."""

    calls_the_model = True
    hints = Hints(in_threads=True, grain=2**23)

    def __init__(self, job: Job, shuffled: dict[bytes, Outputs], turns: Array) -> None:
        super().__init__(job.algorithm.request)
        self.unshuffled = job.algorithm.unshuffled
        self._shuffled = shuffled
        self._turns = turns
        self._repeat_of = {drawn.tobytes(): k for k, drawn in enumerate(job.draws.stream(0))}

    def blocks(self, groups: Sequence[Array], rows: Array, donors: Array) -> Iterator[Block]:
        repeats = np.array([self._repeat_of[drawn.tobytes()] for drawn in donors[0]])
        for k, columns in enumerate(groups):
            kept = self._shuffled[columns.tobytes()]
            outputs = {m: values[repeats].take(self._turns, 1)[None] for m, values in kept.items()}
            yield Block(np.array([k]), slice(0, len(repeats)), slice(0, len(rows)), outputs)
