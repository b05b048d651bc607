"""Scoring and measuring the models of the folds on their held-out parts.

Each part is scored alone, where that can be done. If one is too small or lacks a class, the
held-out predictions of all the folds are scored together.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from sklearn.metrics import make_scorer, r2_score

from permimp._data import Dataset, Groups, Move, as_table
from permimp._engine.errors import LEAST_ROWS
from permimp._engine.inputs import CheckedInputs, ShuffleOptions
from permimp._engine.measurement import Series
from permimp._engine.reporting import NOISE, meaning_of
from permimp._engine.shuffling import measure_shuffles, with_every_class
from permimp._models.model import Model, classes_of
from permimp._models.wrappers import RESPONSES, is_search, score_owner
from permimp._refitting.fitting import scorers_before_fit
from permimp._refitting.folds import Folds, class_codes, split_target
from permimp._refitting.loop import Fitted, columns_of
from permimp._refitting.pooling import join_folds, widen_for_training
from permimp._refitting.variation import hidden_columns, id_columns
from permimp._results.clusters import pick_groups
from permimp._results.importance import ImportanceResult
from permimp._results.records import Meaning
from permimp._scoring.binding import Scoring
from permimp._scoring.metrics.metric import Metric
from permimp._scoring.metrics.steadied import pooled_r2_score
from permimp._scoring.resolve import auto_scoring, is_auto, is_auto_log_loss, knows_classes
from permimp._scoring.scorers import Scorer, as_scorer
from permimp._utils.arrays import Array, distinct_rows
from permimp._utils.checks import count_samples, is_integer
from permimp._utils.workers import Workers
from permimp.samplers import Conditional, Shuffle, Within

_MOST_INFLATION = 1.5  # of drops in R², if each part is scored against its own y
_LEAST_OF_CLASS = 2  # rows in each part, for the standard error of a rank metric
_NEED_EVERY_CLASS = ("decision_function", "predict_log_proba")  # in each fold's model

_SCORED_TOGETHER = (
    "A held-out part is too small or too uniform to be scored alone, so the predictions of all "
    "the folds were scored together."
)


class Score(NamedTuple):
    """One metric without any shuffle, in a form that a worker can send back."""

    name: str
    value: float
    meaning: Meaning
    rows: Array  # of the data
    influence: Array | None  # of each row, if the metric has intervals
    losses: Array | None  # of each row, weighted, if the metric is their mean
    mass: Array | None  # each row's share of that mean's denominator

    @classmethod
    def of(cls, metric: Metric, rows: Array) -> Self:
        influence = metric.row_influence() if metric.has_influence else None
        losses = mass = None
        if (rule := metric.by_row) is not None:
            losses = rule.weights * metric.row_losses()
            mass = rule.weights if rule.mass is None else rule.mass
        return cls(metric.name, metric.baseline, meaning_of(metric), rows, influence, losses, mass)


@dataclass(frozen=True, kw_only=True)
class HeldOut:
    """How the held-out parts of some folds are scored.

    ``score`` and ``measure`` take one fold's model, in a worker. ``join_scores`` and
    ``join_results`` then take what they have returned for all the folds.
    """

    data: Dataset
    scoring: Any
    together: bool = False
    y_variance: float | None = None  # of all held-out rows, if R² is to be taken against it
    hidden: frozenset[str] = frozenset()  # the groups whose donors come from the training rows too
    ids: frozenset[str] = frozenset()  # the groups whose donors must come from the part

    @classmethod
    def of(
        cls, estimator: Any, data: Dataset, scoring: Any, folds: Folds, own_variance: bool = False
    ) -> Self:
        """With ``own_variance``, each part's R² is against its own y, as in scikit-learn."""
        scoring = auto_scoring(estimator, data) if is_auto(scoring) else scoring
        owner = score_owner(estimator)
        named = owner.scoring if scoring is None and is_search(owner) else scoring
        scorers = scorers_before_fit(estimator, named, data)
        y_variance = None if own_variance else _hidden_variance(data, folds)
        together = (
            len(folds) > 1
            and all(scorer.recipe for scorer in scorers)
            and any(_needs_all_parts(s, estimator, data, folds, y_variance) for s in scorers)
        )
        return cls(data=data, scoring=scoring, together=together, y_variance=y_variance)

    def with_donors(self, estimator: Any, groups: Groups, folds: Folds, sampler: Any) -> Self:
        """Find the groups that the parts hide. A sampler of the caller's keeps its own donors."""
        if not groups or not isinstance(sampler, Shuffle | None):
            return self
        hidden = hidden_columns(self.data, folds, columns_of(groups))
        if not len(hidden):
            return self
        id_names = _groups_with(id_columns(estimator, self.data, folds, hidden), groups)
        return replace(self, hidden=_groups_with(hidden, groups) - id_names, ids=id_names)

    def score(self, test: Array, fitted: Fitted, workers: Workers) -> Any:
        if self.together:
            return fitted
        rows = self._known_rows(fitted, test)
        return _scores(self._inputs(fitted, {}, rows, workers), rows)

    def join_scores(self, outcomes: Sequence[Any], folds: Folds) -> list[list[Score]]:
        """Return parts × metrics. Parts that are scored together count as one."""
        if not self.together:
            return list(outcomes)
        inputs, rows = self._joint_inputs(outcomes, folds, {}, Workers())
        return [_scores(inputs, rows)]

    def measure(
        self,
        groups: Groups,
        fold: tuple[Array, Array],
        options: ShuffleOptions,
        seed: int,
        series: Series,
        fitted: Fitted,
        workers: Workers,
    ) -> Any:
        if self.together:
            return fitted
        inputs = self._inputs(fitted, groups, self._known_rows(fitted, fold[1]), workers)
        donors = None
        if not self.hidden.isdisjoint(groups):
            donors = fitted.subset.take(self.data, distinct_rows(*fold)).table
        return self._shuffle(inputs, groups, options, seed, series, donors)

    def join_results(
        self,
        outcomes: Sequence[Any],
        folds: Folds,
        groups: Groups,
        options: ShuffleOptions,
        seed: int,
        workers: Workers,
    ) -> list[ImportanceResult]:
        """Return one result for each metric."""
        if not self.together:
            outside = np.array([name in self.hidden for name in groups])
            return [
                join_folds(results, folds, self.data, outside_donors=outside)
                for results in zip(*outcomes, strict=True)
            ]

        inputs, rows = self._joint_inputs(outcomes, folds, groups, workers)
        # Each row is a donor already, unless some rows are never held out.
        model = inputs.model.given
        donors = as_table(model.numbers()) if len(model.rows) > len(rows) else None
        if isinstance(options.sampler, Within):
            options = replace(options, sampler=fixed_labels(options.sampler, self.data))
        results = self._shuffle(inputs, groups, replace(options, tol=None), seed, Series(), donors)
        for result in results:
            result.notes = [_SCORED_TOGETHER, *([NOISE] if NOISE in result.notes else [])]
        return [widen_for_training(result, folds) for result in results]

    def check(self, options: ShuffleOptions, folds: Folds) -> None:
        """Refuse, before any fit, what does not suit these parts."""
        if self.together and (options.max_time or isinstance(options.sampler, Conditional)):
            raise ValueError(
                "A held-out part of cv is too small or too uniform to be scored alone, and "
                "max_time and Conditional need that. Drop them, or use larger parts."
            )
        parts = [test for _, test in folds]
        for rows in [np.concatenate(parts)] if self.together else parts:
            _for_rows(options, len(rows))
            if options.sampler is not None:
                options.sampler._check(self.data.take(rows))

    def _known_rows(self, fitted: Fitted, rows: Array) -> Array:
        """Leave out the rows of a class that the model never saw, if we chose log loss."""
        if not is_auto_log_loss(self.scoring):
            return rows
        part = self.data.take(rows, table=self.data.table)
        return rows[knows_classes(classes_of(fitted.model), part)]

    def _inputs(
        self, fitted: Fitted, groups: Groups, rows: Array, workers: Workers
    ) -> CheckedInputs:
        if not len(rows):
            raise ValueError(
                "A held-out part has only classes that its training rows lack, so it cannot be "
                "scored. Use a splitter that leaves each class in the training rows."
            )
        data = fitted.subset.take(self.data, rows)
        groups = fitted.subset.place(groups)
        inputs = CheckedInputs.of_groups(fitted.model, data, self.scoring, groups, workers)
        scorers = [self._for_part(scorer, inputs) for scorer in inputs.scorers]
        if all(new is old for new, old in zip(scorers, inputs.scorers, strict=True)):
            return inputs
        return replace(inputs, scorers=scorers, scoring=scorers)

    def _for_part(self, scorer: Scorer, inputs: CheckedInputs) -> Scorer:
        if self.y_variance is not None and _is_plain_r2(scorer):
            return as_scorer(make_scorer(pooled_r2_score, variance=self.y_variance), scorer.name)
        classes = inputs.model.classes
        y = inputs.data.single_target
        if is_auto_log_loss(scorer) or classes is None or y is None or np.isin(classes, y).all():
            return scorer
        return scorer.for_classes(classes)

    def _joint_inputs(
        self, models: Sequence[Fitted], folds: Folds, groups: Groups, workers: Workers
    ) -> tuple[CheckedInputs, Array]:
        """Return all the held-out rows under one model, and their numbers in the data."""
        parts = [self._known_rows(m, test) for m, (_, test) in zip(models, folds, strict=True)]
        rows = np.concatenate(parts)
        never_held_out = np.setdiff1d(folds[-1][0], rows) if self.hidden else np.arange(0)
        model = _OutOfFold(self.data, models, parts, never_held_out, groups, self.ids)
        data = self.data.take(rows, table=as_table(model.numbers()[: len(rows)]))
        own_columns = {name: np.array([1 + k]) for k, name in enumerate(groups)}
        scorers = replace(self, y_variance=None)._inputs(models[0], {}, rows, workers).scorers
        return CheckedInputs(
            Model(model, data.y), data, own_columns, scorers, workers, scorers
        ), rows

    def _shuffle(
        self,
        inputs: CheckedInputs,
        groups: Groups,
        options: ShuffleOptions,
        seed: int,
        series: Series,
        donors: Any,
    ) -> list[ImportanceResult]:
        """Measure the hidden groups with the ``donors``, and the others within the rows."""
        options = _for_rows(options, inputs.data.table.n_rows)
        inputs, options = with_every_class(inputs, options, seed)
        hidden = {} if donors is None else _only(inputs.groups, self.hidden)
        shown = _only(inputs.groups, groups.keys() - hidden.keys())
        if hidden and shown:
            options = options.for_one_of(2, pooled=False)
        found = [
            measure_shuffles(replace(inputs, groups=some), options, seed, series, their_donors)
            for some, their_donors in ((shown, None), (hidden, donors))
            if some
        ]
        return [_join_groups(parts, groups) for parts in zip(*found, strict=True)]


def fixed_labels(sampler: Within, data: Dataset) -> Within:
    """Read the labels once, since their column may come to be dropped or shuffled."""
    labels = np.zeros(data.n_given, dtype=int)
    labels[data.positions] = sampler._labels(data)
    return Within(labels)


def _scores(inputs: CheckedInputs, rows: Array) -> list[Score]:
    metrics = Scoring(inputs.scorers, inputs.model, inputs.data).bind_unshuffled()
    return [Score.of(metric, rows) for metric in metrics]


def _for_rows(options: ShuffleOptions, n_rows: int) -> ShuffleOptions:
    """Let a count as ``max_samples`` be more than the rows."""
    count = options.max_samples
    if n_rows == 1 or (is_integer(count) and count >= n_rows):
        return replace(options, max_samples=1.0)
    return replace(options, max_samples=count_samples(count, n_rows))


def _only(groups: Groups, names: Any) -> Groups:
    return {name: columns for name, columns in groups.items() if name in names}


def _groups_with(columns: Array, groups: Groups) -> frozenset[str]:
    wanted = set(columns.tolist())
    return frozenset(name for name, own in groups.items() if not wanted.isdisjoint(own.tolist()))


def _join_groups(parts: Sequence[ImportanceResult], groups: Groups) -> ImportanceResult:
    """Join the results of different groups on the same rows. ``groups`` has the columns in X."""
    columns = {name: own.tolist() for name, own in groups.items()}
    if len(parts) == 1:
        return replace(parts[0], groups=columns)
    joined = pick_groups(parts, columns)
    if joined.row_importances is None:
        return joined
    names = [name for part in parts for name in part.names]
    by_row = np.hstack([np.asarray(part.row_importances) for part in parts])
    by_name = dict(zip(names, by_row.T, strict=True))
    return replace(joined, row_importances=np.column_stack([by_name[name] for name in groups]))


def _is_plain_r2(scorer: Scorer) -> bool:
    recipe = scorer.recipe
    return recipe is not None and recipe.metric is r2_score and not recipe.options


def _hidden_variance(data: Dataset, folds: Folds) -> float | None:
    """Return the variance of y in all the held-out rows, if the parts hold little of it."""
    y = data.single_target
    if y is None or y.dtype.kind not in "fiu" or len(folds) < 2:
        return None
    rows = np.concatenate([test for _, test in folds])
    total = y[rows].var()
    within = np.array([y[test].var() for _, test in folds])
    # A part's R² is divided by its own variance, so one narrow part inflates the mean.
    if not total > 0 or (within.all() and np.mean(total / within) <= _MOST_INFLATION):
        return None
    weights = None if data.weights is None else data.weights[rows]
    return float(np.cov(y[rows], aweights=weights, ddof=0))


def _needs_all_parts(
    scorer: Scorer, estimator: Any, data: Dataset, folds: Folds, y_variance: float | None
) -> bool:
    """Tell whether some part cannot be scored alone by this metric."""
    if min(len(test) for _, test in folds) < LEAST_ROWS:
        return True
    facts = scorer.facts
    if facts is None:
        return False
    if facts.needs == "numbers":
        return facts.needs_varied_y and y_variance is not None and not _is_plain_r2(scorer)

    y = split_target(data)
    if y is not None and y.dtype.names:  # survival times, of which only the events can be ranked
        return min(y[y.dtype.names[0]][test].sum() for _, test in folds) < _LEAST_OF_CLASS
    classes = class_codes(estimator, data)
    if facts.row_loss is not None or not classes.any():
        return False
    counts = np.array(
        [np.bincount(classes[test], minlength=classes.max() + 1) for _, test in folds]
    )
    if facts.needs == "ranks":
        return bool(counts.min() < _LEAST_OF_CLASS)
    return bool(np.count_nonzero(counts, axis=1).min() < 2)


class _OutOfFold:
    """The folds' models as one model, which predicts each row by the fold that holds it out.

    Its X holds numbers of its ``rows``: first the row itself, and then for each group the row that
    gives its values. So the engine shuffles numbers, and the real rows are built here.
    """

    def __init__(
        self,
        data: Dataset,
        models: Sequence[Fitted],
        parts: Sequence[Array],
        only_donors: Array,
        groups: Groups,
        ids: frozenset[str],
    ) -> None:
        self.rows = np.concatenate([*parts, only_donors])
        sizes = [len(rows) for rows in (*parts, only_donors)]
        self._folds = np.repeat([*range(len(parts)), len(parts) - 1], sizes)
        self._table = data.table
        self._subsets = [fitted.subset for fitted in models]
        self._models = [Model(fitted.model) for fitted in models]
        self._columns = [np.arange(0), *groups.values()]
        self._is_id = np.array([False, *(name in ids for name in groups)])

        self.classes_ = self._models[0].classes
        self._lacks_a_class = False
        if isinstance(self.classes_, np.ndarray):
            self.classes_ = np.unique(np.concatenate([model.classes for model in self._models]))
            self._lacks_a_class = any(len(m.classes) < len(self.classes_) for m in self._models)

    def numbers(self) -> Array:
        """Return its X for all its rows, without any shuffle."""
        return np.repeat(np.arange(len(self.rows), dtype=np.int32)[:, None], len(self._columns), 1)

    def __getattr__(self, name: str) -> Any:
        if name not in (*RESPONSES, "__sklearn_tags__"):
            raise AttributeError(name)
        if name in _NEED_EVERY_CLASS and self._lacks_a_class:
            raise AttributeError(name)
        method = getattr(self._models[0].core, name)  # or the error, if the models lack it
        if name not in RESPONSES:
            return method

        def respond(numbers: Array) -> Array:
            return self._respond(name, numbers)

        respond.__name__ = name  # scikit-learn tells probabilities from scores by the name
        return respond

    def _respond(self, method: str, numbers: Array) -> Array:
        own = numbers[:, 0]
        moved = (numbers != own[:, None]).argmax(axis=1)  # at most one group is shuffled in a row
        donors = numbers[np.arange(len(own)), moved]
        folds = self._folds[own]
        donors = np.where(self._is_id[moved] & (self._folds[donors] != folds), own, donors)

        order = np.lexsort([moved, folds])
        outputs = []
        for of_fold in _runs(order, folds):
            moves = [
                Move(self._columns[moved[run[0]]], self.rows[own[run]], self.rows[donors[run]])
                for run in _runs(of_fold, moved)
            ]
            outputs.append(self._call(folds[of_fold[0]], method, self._table.mix(moves)))
        return np.concatenate(outputs)[np.argsort(order)]

    def _call(self, fold: int, method: str, X: Any) -> Array:
        model = self._models[fold]
        if len(self._subsets[fold].kept) < self._table.n_columns:
            X = self._subsets[fold].of(as_table(X))
        outputs = model.call(method, X)
        if method != "predict_proba" or not isinstance(self.classes_, np.ndarray):
            return outputs
        # A class that this model never saw has probability 0.
        probabilities = np.zeros((len(outputs), len(self.classes_)), outputs.dtype)
        probabilities[:, self.classes_.searchsorted(model.classes)] = outputs
        return probabilities


def _runs(items: Array, keys: Array) -> list[Array]:
    """Cut the items where their key changes."""
    return np.split(items, 1 + np.flatnonzero(np.diff(keys[items])))
