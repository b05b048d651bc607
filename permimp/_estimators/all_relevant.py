"""The selector that keeps every group that carries signal."""

from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.model_selection import GroupKFold, StratifiedGroupKFold, StratifiedKFold
from sklearn.utils.validation import check_is_fitted

from permimp._data import Dataset, Groups, resolve_groups
from permimp._data.grouping import correlated_groups
from permimp._engine.reporting import deliver
from permimp._estimators.ordered_rows import warn_about_ordered_rows
from permimp._estimators.refitting import RefittingSelector, SelectionJob
from permimp._estimators.relevance import (
    Rounds,
    confirm_by_shadows,
    confirm_by_shortlist,
    draw_folds,
    needs_shadows,
    needs_shortlist,
    with_shuffled,
)
from permimp._inference.intervals import correct
from permimp._inference.standard_errors import LEAST_LABELS
from permimp._refitting.folds import DEFAULT_FOLDS, FoldSource, is_count
from permimp._results.charts.selection import draw_rounds
from permimp._utils.arrays import Array
from permimp._utils.checks import check_count, check_share
from permimp._utils.errors import warn

MOST_COLUMNS = 2000
_NEAR_COPY = 0.9  # the association at which "auto" joins columns
_FLOORS = 3  # the floor is the size of the most negative importance
_PLAIN_ALPHA = 0.05
_USUAL_MEASUREMENTS = 3 * DEFAULT_FOLDS  # only a guess, for whether compiling code will pay
_TOO_WIDE = (
    f'X has over {MOST_COLUMNS:,} columns, so feature_groups="auto" did not look for near copies, '
    "and each column stands alone."
)


class AllRelevantSelector(RefittingSelector):
    """Keep every feature that carries signal, even if others carry the same.

    It asks the question of Boruta, in a few rounds of cross-validation. Each round confirms the
    groups whose held-out permutation importance is significant. These are then shuffled in the
    training data too, so that the next round can find those that they hid. When a round confirms
    nothing, the groups of a wide table are compared with shuffled ones, and the best of the rest
    are tested in a model of their own. The rule is a heuristic, with no proven error rate.

    ``n_repeats``, ``max_samples``, ``tol``, ``sampler`` and ``algorithm`` are those of
    ``permutation_importance``, for each held-out part.

    Parameters
    ----------
    estimator : estimator
        The model. It is cloned.
    alpha : float, default=0.01
        Confirm a group whose Benjamini-Hochberg p-value is at most this. A group is also confirmed
        if its importance is over three times the size of the most negative one, and its plain
        p-value is at most 0.05.
    max_rounds : int, default=10
        Stop after this many rounds, with a warning if the last still confirmed a group. The tests
        that follow a round which confirmed nothing do not count.
    always_keep : list, optional
        Columns or groups, by name or position, that are in every fit and in the selection. They
        are never shuffled, so a feature that only repeats them may be dropped.
    feature_groups : "auto", list, dict, function or None, default="auto"
        Columns that are kept or dropped together. Those in no group stand alone, and groups may
        not overlap. ``"auto"`` is ``correlated_groups(X, 0.9, categories=True)``, or single
        columns if X is too wide for that.
    scoring : "auto", str, scorer or None, default="auto"
        One metric. ``"auto"`` is log loss for a classifier with probabilities, and else the
        model's own ``score``.
    cv : None, int, splitter or iterable of splits
        A count, 5 by default, gives shuffled folds that are drawn again for each round. If
        ``groups`` has 20 labels or more, they keep the rows of a label together.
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
        1 for a kept column. The others follow by their group's importance in the round that
        confirmed nothing.
    order_ : list of str
        The names of all groups, best first, after those that are always kept. The confirmed ones
        come by round, and within a round by importance.
    rounds_ : list of ImportanceResult
        The importances of all groups in each round, and then in each later test that confirmed a
        group.
    confirmed_ : dict
        From the name of each confirmed group to the position in ``rounds_`` that confirmed it.
    estimator_ : estimator
        The model that predicts from the kept columns, or a dummy if there are none. If it may
        refer to columns by name or position, it gets the others too, each held at one value.

    Examples
    --------
    >>> from sklearn.datasets import make_friedman1
    >>> from sklearn.ensemble import ExtraTreesRegressor
    >>> from permimp import AllRelevantSelector
    >>> X, y = make_friedman1(400, 12, random_state=0)  # the first five columns make y
    >>> selector = AllRelevantSelector(ExtraTreesRegressor(10), random_state=0).fit(X, y)
    >>> selector.get_support(indices=True).tolist()
    [0, 1, 2, 3, 4]
    """

    _needs_p_values = True
    _to_keep_more = (
        "No group stood out from noise. Raise alpha, or try more rows or another model. If many "
        "columns are correlated, pass feature_groups=correlated_groups(X, threshold=0.5)."
    )

    def __init__(
        self,
        estimator: Any,
        *,
        alpha: float = 0.01,
        max_rounds: int = 10,
        always_keep: Any = None,
        feature_groups: Any = "auto",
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
        self.alpha = alpha
        self.max_rounds = max_rounds
        self.always_keep = always_keep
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
        check_share("alpha", self.alpha)
        check_count("max_rounds", self.max_rounds)

    @property
    def _finds_groups(self) -> bool:
        return isinstance(self.feature_groups, str) and self.feature_groups == "auto"

    def _groups(self, data: Dataset) -> Groups:
        if not self._finds_groups:
            return super()._groups(data)
        table = data.table
        copies = None
        if table.n_columns <= MOST_COLUMNS:
            copies = correlated_groups(table.native, _NEAR_COPY, categories=True)
        return resolve_groups(copies, table, data.names)

    def _select(self, job: SelectionJob) -> tuple[dict[str, int], dict[str, Any]]:
        if is_count(self.cv):
            job = replace(job, cv=_with_whole_labels(job.cv, self.cv or DEFAULT_FOLDS))
        job = replace(job, refits=job.refits.expecting(_USUAL_MEASUREMENTS))
        rounds = self._play_rounds(job)
        deliver(rounds.results[:1])  # in later rounds, all importances may be 0

        if len(rounds.results) - 1 not in rounds.confirmed.values():
            job = replace(job, refits=job.refits.after(rounds.results[0]))
            self._look_closer(job, rounds)
        elif len(rounds.confirmed) < len(job.groups):
            warn(
                f"The last of max_rounds={self.max_rounds} rounds still confirmed features, so "
                "more may be hidden. Raise max_rounds."
            )
        warn_about_ordered_rows(job, rounds)
        if self._finds_groups and job.cv.data.table.n_columns > MOST_COLUMNS:
            for result in rounds.results:
                result.notes.append(_TOO_WIDE)

        order = rounds.best_first()
        dropped = order[len(rounds.confirmed) :]
        ranks = dict.fromkeys(rounds.confirmed, 1)
        ranks |= {name: rank for rank, name in enumerate(dropped, 2)}
        return ranks, {"rounds_": rounds.results, "confirmed_": rounds.confirmed, "order_": order}

    def _play_rounds(self, job: SelectionJob) -> Rounds:
        """Go on until a round confirms nothing, no group is open, or ``max_rounds`` is reached."""
        names = list(job.groups)
        n_rows = job.cv.data.table.n_rows
        refits = job.refits
        rounds = Rounds()
        p_values = np.ones(len(names))  # a confirmed group keeps the one that confirmed it
        is_open = np.ones(len(names), dtype=bool)
        for _ in range(self.max_rounds):
            result = refits.cross_validate(job.groups, draw_folds(job), job.rng, job.run)
            p_values[is_open] = result.p_values()[is_open]
            is_new = is_open & _stands_out(result.importances_mean, p_values, self.alpha)
            is_open &= ~is_new
            new = [names[k] for k in np.flatnonzero(is_new)]
            rounds.add(result, new)
            if not new or not is_open.any():
                break
            refits = refits.after(result)
            for name in new:
                refits = with_shuffled(refits, job.groups[name], job.rng.permutation(n_rows))
        return rounds

    def _look_closer(self, job: SelectionJob, rounds: Rounds) -> None:
        """Look for the groups that are too weak for a round to confirm."""
        n_confirmed = len(rounds.confirmed)
        if needs_shadows(job, rounds):
            confirm_by_shadows(job, rounds)
        if len(rounds.confirmed) == n_confirmed and needs_shortlist(job, rounds):
            confirm_by_shortlist(job, rounds, self.alpha)

    def _order_of_old_fit(self) -> list[str]:
        return Rounds(self.rounds_, self.confirmed_).best_first()

    def plot(self, ax: Any = None) -> Any:
        """Draw each group's importance in the round that decided it, and return the axes."""
        check_is_fitted(self)
        rounds = Rounds(self.rounds_, self.confirmed_)
        means = rounds.when_decided([result.importances_mean for result in self.rounds_])
        bounds = rounds.when_decided([result.confidence_interval() for result in self.rounds_])
        return draw_rounds(self.rounds_[0], means, bounds, self.confirmed_, ax)


def _stands_out(means: Array, p_values: Array, alpha: float) -> Array:
    """Mark the groups that are significant among all, or far above the worst that noise does."""
    floor = -means.min(initial=0, where=np.isfinite(means))
    above_noise = (means > _FLOORS * floor) & (p_values <= _PLAIN_ALPHA)
    return (correct(p_values, "bh") <= alpha) | above_noise


def _with_whole_labels(source: FoldSource, n_folds: int) -> FoldSource:
    """Hold out whole labels. If not, a useless column can tell the model a row's label."""
    labels = source.data.labels
    if labels is None or labels.n_labels < max(LEAST_LABELS, n_folds):
        return source
    splitter = StratifiedGroupKFold if isinstance(source.cv, StratifiedKFold) else GroupKFold
    return replace(source, cv=splitter(n_folds, shuffle=True))


AllRelevantSelector.__module__ = "permimp"
