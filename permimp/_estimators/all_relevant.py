"""The selector that keeps every group that carries signal."""

from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.utils.validation import check_is_fitted

from permimp._data import Dataset, Groups, Move, as_table, resolve_groups
from permimp._data.association import MOST_COLUMNS
from permimp._data.grouping import correlated_groups
from permimp._engine.reporting import deliver
from permimp._engine.shuffling import LEAST_ROWS
from permimp._estimators.refitting import RefittingSelector, SelectionJob
from permimp._inference.p_values import correct
from permimp._refitting.folds import Folds
from permimp._refitting.refits import Refits
from permimp._results.charts.selection import draw_rounds
from permimp._results.importance import ImportanceResult
from permimp._utils.arrays import Array
from permimp._utils.checks import check_count, check_share
from permimp._utils.errors import warn

_NEAR_COPY = 0.9  # the association at which "auto" joins columns
_FLOORS, _PLAIN_ALPHA = 3, 0.05
_TOO_WIDE = (
    f'X has over {MOST_COLUMNS:,} columns, so feature_groups="auto" did not look for near copies, '
    "and each column stands alone."
)


class AllRelevantSelector(RefittingSelector):
    """Keep every feature that carries signal, even if others carry the same.

    It asks the question of Boruta, in a few rounds of cross-validation. Each round confirms the
    groups whose held-out permutation importance is significant. These are then shuffled in the
    training data too, so that the next round can find those that they hid. The rule is a
    heuristic, with no proven error rate.

    ``n_repeats``, ``sampler`` and ``algorithm`` are those of ``permutation_importance``.

    Parameters
    ----------
    estimator : estimator
        The model. It is cloned.
    alpha : float, default=0.01
        Confirm a group whose Benjamini-Hochberg p-value is at most this. A group is also confirmed
        if its importance is over three times the size of the most negative one, and its plain
        p-value is at most 0.05.
    max_rounds : int, default=10
        Stop after this many rounds, with a warning if the last still confirmed a group.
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
        A count, 5 by default, gives shuffled folds that are drawn again for each round.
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
        1 for a kept column. The others follow by their group's importance in the last round.
    order_ : list of str
        The names of all groups, best first, after those that are always kept. The confirmed ones
        come by round, and within a round by importance.
    rounds_ : list of ImportanceResult
        The importances of all groups in each round.
    confirmed_ : dict
        From the name of each kept group to the position in ``rounds_`` that confirmed it.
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
    _to_keep_more = "No group stood out from noise. Raise alpha, or try more rows or another model."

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
        table, copies = data.table, None
        if table.n_columns <= MOST_COLUMNS:
            copies = correlated_groups(table.native, _NEAR_COPY, categories=True)
        return resolve_groups(copies, table, data.names)

    def _select(self, job: SelectionJob) -> tuple[dict[str, int], dict[str, Any]]:
        groups, refits, rng = job.groups, job.refits, job.rng
        names, p_values, still_open = list(groups), np.ones(len(groups)), np.ones(len(groups), bool)
        rounds: list[ImportanceResult] = []
        confirmed: dict[str, int] = {}
        for number in range(self.max_rounds):
            folds = _checked(job.cv.draw(rng), refits)
            rounds.append(refits.cross_validate(groups, folds, rng, job.run))
            p_values[still_open] = rounds[-1].p_values()[still_open]
            new = still_open & _stands_out(rounds[-1].importances_mean, p_values, self.alpha)
            still_open &= ~new
            confirmed |= {names[k]: number for k in np.flatnonzero(new)}
            if not (new.any() and still_open.any()):
                break
            refits = _shuffled(refits, [groups[names[k]] for k in np.flatnonzero(new)], rng)
        else:
            warn(
                f"The last of max_rounds={self.max_rounds} rounds still confirmed features, so "
                "more may be hidden. Raise max_rounds."
            )
        deliver(rounds[:1], several=False)  # in later rounds, all importances may well be 0
        if self._finds_groups and len(job.refits.trainer.data.names) > MOST_COLUMNS:
            for result in rounds:
                result.notes.append(_TOO_WIDE)
        order = _best_first(rounds, confirmed)
        ranks = {name: rank for rank, name in enumerate(order[len(confirmed) :], 2)}
        attributes = {"rounds_": rounds, "confirmed_": confirmed, "order_": order}
        return ranks | dict.fromkeys(confirmed, 1), attributes

    def _order_of_old_fit(self) -> list[str]:
        return _best_first(self.rounds_, self.confirmed_)

    def plot(self, ax: Any = None) -> Any:
        """Draw each group's importance in the round that decided it, and return the axes."""
        check_is_fitted(self)
        return draw_rounds(self.rounds_, self.confirmed_, ax)


def _best_first(rounds: list[ImportanceResult], confirmed: dict[str, int]) -> list[str]:
    """Sort by the round that confirmed a group, and then by its importance in that round."""
    names = rounds[0].names
    kept_in = np.array([confirmed.get(name, len(rounds)) for name in names])
    means = np.array([result.importances_mean for result in rounds])
    deciding = means[kept_in.clip(max=len(rounds) - 1), np.arange(len(names))]
    return [names[k] for k in np.lexsort([-deciding, kept_in])]


def _checked(folds: Folds, refits: Refits) -> Folds:
    if (fewest := min(len(test) for _, test in folds)) < LEAST_ROWS:
        raise ValueError(
            f"A held-out part of cv has {fewest} rows, and a p-value needs at least {LEAST_ROWS}. "
            "Use more rows or fewer folds."
        )
    refits.check([test for _, test in folds])
    return folds


def _stands_out(means: Array, p_values: Array, alpha: float) -> Array:
    """Mark the groups that are significant among all, or far above the worst that noise does."""
    floor = -means.min(initial=0, where=np.isfinite(means))
    above_noise = (means > _FLOORS * floor) & (p_values <= _PLAIN_ALPHA)
    return (correct(p_values, "bh") <= alpha) | above_noise


def _shuffled(refits: Refits, groups: list[Array], rng: np.random.RandomState) -> Refits:
    """Shuffle each group over all rows, by an order of its own, and leave it in its place."""
    data = refits.trainer.data
    table, rows = data.table, np.arange(data.table.n_rows)
    for columns in groups:
        table = as_table(table.mix([Move(columns, rows, rng.permutation(rows))]))
    return replace(refits, trainer=replace(refits.trainer, data=replace(data, table=table)))


AllRelevantSelector.__module__ = "permimp"
