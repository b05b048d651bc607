"""The selector that finds the fewest groups that score as well as any."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any, Self

import numpy as np
from sklearn.utils.validation import check_is_fitted

from permimp._data import RowLabels
from permimp._engine.measurement import check_baseline
from permimp._engine.reporting import deliver
from permimp._estimators.refitting import RefittingSelector, SelectionJob
from permimp._estimators.selection import ROUNDING, count_of
from permimp._inference.standard_errors import LEAST_LABELS
from permimp._refitting.fitting import check_one_metric
from permimp._refitting.folds import Folds, class_codes
from permimp._refitting.held_out import HeldOut, Score
from permimp._refitting.loop import Fitted, FoldTask, fit_and_measure
from permimp._refitting.refits import Refits
from permimp._results.charts.selection import draw_curve
from permimp._results.importance import ImportanceResult
from permimp._scoring.resolve import scoring_for_any_classes
from permimp._utils.arrays import Array
from permimp._utils.checks import check_count, is_integer
from permimp._utils.seeds import draw_seed
from permimp._utils.workers import Workers

_RULES = ("smallest", "best")


class RecursiveSelector(RefittingSelector):
    """Find the fewest features that score as well as any, by recursive feature elimination.

    It does the job of ``RFECV`` for any model and any X, with held-out permutation importance in
    place of the model's own. Each fold drops the least important groups step by step, and scores
    each size on rows that never ranked a group. One more elimination, which ranks by all folds,
    then decides which groups to keep.

    ``n_repeats``, ``max_samples``, ``tol``, ``sampler`` and ``algorithm`` are those of
    ``permutation_importance``, for each held-out part.

    Parameters
    ----------
    estimator : estimator
        The model. It is cloned.
    n_features_to_select : "smallest", "best", int or float, default="smallest"
        How many groups to keep: the fewest within one standard error of the best score, those
        with the best score, or a count or share of them.
    min_features : int, default=1
        The fewest groups that it may keep. The elimination goes down to this size for the sake of
        ``order_``, so a higher value also saves fits.
    always_keep : list, optional
        Columns or groups, by name or position, that are in every fit and in the selection. They
        are never shuffled, and count towards no size.
    step : float or int, default=0.2
        The share of the remaining groups to drop at each step, and at least one. An integer is a
        count.
    feature_groups : list, dict or function, optional
        Columns that are kept or dropped together, and counted as one. Those in no group stand
        alone, and groups may not overlap.
    scoring : "auto", str, scorer or None, default="auto"
        One metric, as in ``PermutationImportance``.
    cv : None, int, splitter or iterable of splits
        A count, 5 by default, gives the folds of ``PermutationImportance``. To find the size, the
        training rows of each fold are split again: by the same splitter's last split, or by a
        default fold where that does not serve.
    refit : bool, default=True
        Fit ``estimator_`` on the kept columns. If False, this is a plain selector.
    n_jobs : int, optional
        How many folds to run at once. It does not change the outcome.
    random_state : int, RandomState or Generator, optional
        Seeds the shuffles, and the folds and the model where they have no seed of their own.
    verbose : int, default=0
        If positive, show a progress bar.

    Attributes
    ----------
    support_ : ndarray of shape (n_features_in_,)
        Whether each column is kept.
    ranking_ : ndarray of shape (n_features_in_,)
        1 for a kept column, 2 for one that the last step dropped, and so on.
    order_ : list of str
        The names of all groups, best first, after those that are always kept. ``order_[:k]`` is
        the choice of k groups in all.
    cv_results_ : dict of ndarray
        ``n_features``, which counts groups in ascending order, and for each size the
        ``mean_test_score`` and ``std_test_score`` over the folds. With a count there is none.
    estimator_ : estimator
        The model that predicts from the kept columns. If it may refer to columns by name or
        position, it gets the others too, each held at one value.

    Examples
    --------
    >>> from sklearn.datasets import make_regression
    >>> from sklearn.linear_model import Ridge
    >>> from permimp import RecursiveSelector
    >>> X, y = make_regression(300, 12, n_informative=3, noise=5, shuffle=False, random_state=0)
    >>> RecursiveSelector(Ridge(), random_state=0).fit(X, y).get_support(indices=True).tolist()
    [0, 1, 2]
    """

    _needs_p_values = False
    _choice: tuple[int, str]  # the chosen number of groups, and the name of the curve's metric
    min_features = 1  # for selectors that older versions pickled

    def __init__(
        self,
        estimator: Any,
        *,
        n_features_to_select: float | str = "smallest",
        min_features: int = 1,
        always_keep: Any = None,
        step: float = 0.2,
        feature_groups: Any = None,
        scoring: Any = "auto",
        cv: Any = None,
        n_repeats: int | str = 5,
        max_samples: float = 1.0,
        tol: float | None = None,
        sampler: Any = None,
        refit: bool = True,
        algorithm: str = "auto",
        n_jobs: int | None = None,
        random_state: Any = None,
        verbose: int = 0,
    ) -> None:
        self.estimator = estimator
        self.n_features_to_select = n_features_to_select
        self.min_features = min_features
        self.always_keep = always_keep
        self.step = step
        self.feature_groups = feature_groups
        self.scoring = scoring
        self.cv = cv
        self.n_repeats = n_repeats
        self.max_samples = max_samples
        self.tol = tol
        self.sampler = sampler
        self.refit = refit
        self.algorithm = algorithm
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.verbose = verbose

    def _check_params(self) -> None:
        super()._check_params()
        check_count("min_features", self.min_features)
        step = self.step
        is_share = isinstance(step, Real) and 0 < float(step) < 1
        if not (is_share or (is_integer(step) and step >= 1)):
            raise ValueError(
                f"step must be a share in (0, 1) or an integer of at least 1; got {step!r}."
            )

    def _wanted_size(self, job: SelectionJob) -> int | str:
        """Return a count, or the rule that finds one."""
        n_groups = len(job.groups)
        size = count_of("n_features_to_select", self.n_features_to_select, n_groups, _RULES)
        for name, count in {
            "n_features_to_select": size,
            "min_features": self.min_features,
        }.items():
            if not isinstance(count, str) and count > n_groups:
                raise ValueError(
                    f"{name}={count} is more than the {n_groups} groups of columns to select from "
                    f"(n_features={job.cv.data.table.n_columns}). Lower it."
                )
        if not isinstance(size, str) and size < self.min_features:
            raise ValueError(
                f"n_features_to_select={self.n_features_to_select} is less than "
                f"min_features={self.min_features}. Change one of them."
            )
        return size

    def _sizes(self, most: int, least: int) -> list[int]:
        """List the numbers of groups along an elimination, from ``most`` down to ``least``."""
        sizes = [most]
        while sizes[-1] > least:
            if is_integer(self.step):
                n_dropped = int(self.step)
            else:
                n_dropped = max(1, math.floor(self.step * sizes[-1] + ROUNDING))
            sizes.append(max(least, sizes[-1] - n_dropped))
        return sizes

    def _select(self, job: SelectionJob) -> tuple[dict[str, int], dict[str, Any]]:
        size = self._wanted_size(job)
        folds = job.cv.draw(job.rng)
        n_eliminations = 2 if isinstance(size, str) else 1
        n_steps = len(self._sizes(len(job.groups), self.min_features))
        refits = job.refits.expecting(n_eliminations * n_steps * len(folds))

        attributes: dict[str, Any] = {"cv_results_": None, "_choice": None}
        if isinstance(size, str):
            attributes = self._find_size(job, refits, folds, rule=size)
            size = attributes["_choice"][0]

        sizes = self._sizes(len(job.groups), int(size))
        smaller_sizes = self._sizes(int(size), self.min_features)[1:]
        order = _order_by_elimination(job, refits, folds, sizes + smaller_sizes, int(size))
        ranks: dict[str, int] = {}
        for step, count in enumerate(sizes):
            ranks |= dict.fromkeys(order[:count], len(sizes) - step)
        return ranks, attributes | {"order_": order}

    def _find_size(
        self, job: SelectionJob, refits: Refits, folds: Folds, rule: str
    ) -> dict[str, Any]:
        """Score each size on rows that ranked no group. Those that did would flatter it."""
        sizes = self._sizes(len(job.groups), self.min_features)
        curves = _score_sizes(job, refits, folds, sizes)

        ascending = sizes[::-1]
        scores = np.array([curve.scores for curve in curves])
        cv_results = {
            "n_features": np.array(ascending),
            "mean_test_score": scores.mean(axis=0),
            "std_test_score": scores.std(axis=0),
        }
        size = ascending[choose_size(curves, rule, job.cv.data.labels)]
        return {"cv_results_": cv_results, "_choice": (size, curves[0].scoring)}

    def _order_of_old_fit(self) -> list[str] | None:
        """Such a fit has only ``ranking_``, so columns of one rank stay in the order of X."""
        if self.feature_groups is not None:
            return None
        default_names = [f"x{j}" for j in range(self.n_features_in_)]
        names = getattr(self, "feature_names_in_", default_names)
        return [names[j] for j in np.argsort(self.ranking_, kind="stable")]

    def plot(self, ax: Any = None) -> Any:
        """Draw the held-out score against the size, mark the choice, and return the axes."""
        check_is_fitted(self)
        if not hasattr(self, "cv_results_"):
            raise ValueError(
                "There is no curve to draw, since n_features_to_select was a count. Fit with "
                '"smallest" or "best", or read ranking_.'
            )
        size, scoring = self._choice
        # The chart speaks of features, and not of groups, if its largest size equals this count.
        n_columns = self.n_features_in_
        if len(getattr(self, "order_", ())) == n_columns:  # some may be always kept
            n_columns = self.cv_results_["n_features"][-1]
        return draw_curve(self.cv_results_, size, scoring, n_columns, ax)


RecursiveSelector.__module__ = "permimp"


def _best_first(result: ImportanceResult) -> list[str]:
    """Groups that tie stay in the order that the previous step gave them."""
    return [result.names[k] for k in np.argsort(-result.importances_mean, kind="stable")]


def _order_by_elimination(
    job: SelectionJob, refits: Refits, folds: Folds, sizes: list[int], n_kept: int
) -> list[str]:
    """Rank by all folds at each size. Each step puts only the remaining groups in a new order.

    The steps go on below ``n_kept``, to put the kept groups in order too.
    """
    order = list(job.groups)
    measured_sizes = sizes[:-1] or sizes  # the last size has nothing more to drop
    for size in measured_sizes:
        groups = {name: job.groups[name] for name in order[:size]}
        try:
            result = refits.cross_validate(groups, folds, job.rng, job.run)
        except ValueError:
            if size > n_kept or size == len(order):
                raise
            break  # the model needs more columns than these, but the choice is made already
        refits = refits.after(result)
        if size == len(order) > 1:
            deliver([result])  # for its warnings
        order[:size] = _best_first(result)
    return order


@dataclass(frozen=True)
class FoldCurve:
    """One fold's scores, smallest size first. Only a per-row loss has the last two fields."""

    scoring: str  # the metric, in words
    scores: Array
    rows: Array
    losses: Array | None = None  # sizes × rows, weighted
    mass: Array | None = None  # each row's share of the metric's denominator, with mean 1

    @classmethod
    def of(cls, scores: Sequence[Score]) -> Self:
        first = scores[0]
        name = first.meaning.metric_title or first.name
        if first.meaning.metric_title and first.meaning.is_loss:
            name += ", negated"
        for score in scores:
            check_baseline(score.name, score.value)
        values = np.array([score.value for score in scores])
        if any(score.losses is None for score in scores):
            return cls(name, values, first.rows)
        return cls(name, values, first.rows, np.array([s.losses for s in scores]), first.mass)


def _score_sizes(
    job: SelectionJob, refits: Refits, folds: Folds, sizes: list[int]
) -> list[FoldCurve]:
    """Walk down the sizes. Each fold ranks on some of its training rows, and fits on the rest."""
    trainer = refits.trainer
    inner = [job.cv.split_again(train, job.rng) for train, _ in folds]
    for_scores = HeldOut.of(trainer.estimator, trainer.data, refits.scoring, folds)
    for_ranks = HeldOut(data=trainer.data, scoring=_scoring_for_ranks(refits, inner))
    for_ranks.check(refits.options, inner)
    for_ranks = for_ranks.with_donors(trainer.estimator, job.groups, inner, refits.options.sampler)

    orders = [list(job.groups) for _ in folds]
    by_size = []
    for size in sizes:
        tasks = []
        for (_, test), split, order in zip(folds, inner, orders, strict=True):
            groups = {name: job.groups[name] for name in order[:size]}
            steps = [partial(for_scores.score, test)]
            if size > sizes[-1]:
                how = (refits.options, draw_seed(job.rng), refits.series)
                steps.append(partial(for_ranks.measure, groups, split, *how))
            tasks.append(FoldTask(trainer, split[0], refits.columns(groups), partial(_each, steps)))
        scores, *rankings = zip(*fit_and_measure(tasks, job.run), strict=True)
        by_size.append([metrics[0] for metrics in for_scores.join_scores(scores, folds)])
        if rankings:
            results = [metrics[0] for metrics in rankings[0]]
            check_one_metric(refits.scoring, results)
            refits = refits.after(*results)
            orders = [_best_first(result) for result in results]
    return [FoldCurve.of(scores) for scores in zip(*by_size[::-1], strict=True)]


def _scoring_for_ranks(refits: Refits, inner: Folds) -> Any:
    """ROC AUC needs every class on both sides of an inner split, and a rare one may be missing."""
    trainer = refits.trainer
    classes = class_codes(trainer.estimator, trainer.data)
    has_all = all(len(np.unique(classes[rows])) > classes.max() for pair in inner for rows in pair)
    if has_all or not str(refits.scoring).startswith("roc_auc"):
        return refits.scoring
    return scoring_for_any_classes(trainer.estimator)


def _each(steps: Sequence[Callable[..., Any]], fitted: Fitted, workers: Workers) -> list[Any]:
    return [step(fitted, workers) for step in steps]


def choose_size(folds: Sequence[FoldCurve], rule: str, labels: RowLabels | None = None) -> int:
    """Return the place of the best size, or of the smallest within one standard error of it."""
    scores = np.array([fold.scores for fold in folds])
    best = int(scores.mean(axis=0).argmax())
    if rule == "best":
        return best
    differences = scores[:, best, None] - scores  # folds × sizes
    terms = _error_terms(folds, differences, best, labels)
    n_units = len(terms)
    variance = np.square(terms).sum(axis=0) * n_units / max(n_units - 1, 1)
    return int(np.argmax(differences.mean(axis=0) <= np.sqrt(variance)))


def _error_terms(
    folds: Sequence[FoldCurve], differences: Array, best: int, labels: RowLabels | None
) -> Array:
    """Return what each unit of evidence adds to the error of each size, as units × sizes.

    A unit is a label or else a row, however often it is held out. If the metric has no loss for
    each row, a unit is a fold.
    """
    mean_differences = differences.mean(axis=0)
    by_row = []
    for fold in folds:
        if fold.losses is None or fold.mass is None:
            return (differences - mean_differences) / len(folds)
        row_differences = fold.losses - fold.losses[best]
        by_row.append((row_differences - np.outer(mean_differences, fold.mass)) / len(fold.rows))

    units = np.concatenate([fold.rows for fold in folds])
    if labels is not None and labels.n_labels >= LEAST_LABELS:
        units = labels.codes[units]
    units = np.unique(units, return_inverse=True)[1]
    by_unit = [np.bincount(units, terms) for terms in np.hstack(by_row)]
    return np.transpose(by_unit) / len(folds)
