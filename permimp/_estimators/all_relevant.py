"""The selector that keeps every group that carries signal: by rounds, and then by a shortlist."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from sklearn.utils.validation import check_is_fitted

from permimp._data import Dataset, Groups, Move, as_table, resolve_groups
from permimp._data.grouping import NEAR_COPY, find_clusters
from permimp._data.groups import name_group, unique_names
from permimp._engine.reporting import deliver
from permimp._estimators.base import set_apart
from permimp._estimators.refitting import RefittingSelector, SelectionJob
from permimp._inference.intervals import correct, t_p_values
from permimp._refitting.folds import DEFAULT_FOLDS
from permimp._refitting.refits import Refits, columns_of
from permimp._results.charts.selection import draw_rounds
from permimp._results.clusters import pick_groups
from permimp._results.importance import ImportanceResult
from permimp._utils.arrays import Array
from permimp._utils.checks import check_count, check_share
from permimp._utils.errors import warn

_LOOSEST = 0.3  # the least association at which "auto" joins columns, in a very wide table
_FLOORS = 3  # the floor is the size of the most negative importance
_PLAIN_ALPHA = 0.05
_FEW_LABELS = 20  # with fewer in ``groups``, even a strong column seldom has a tiny p-value
_FEW_LABELS_ALLOWANCE = 5  # times alpha
_USUAL_MEASUREMENTS = 3 * DEFAULT_FOLDS  # only a guess, for whether compiling code will pay

_SHORTLIST = 5  # groups
_LEAST_OPEN = 20  # with fewer open groups, a round is hardly diluted
_NARROWING = 4  # each fit on the way to the shortlist has this many times fewer open groups
# The shortlist is chosen on the rows that then test it, so alpha falls with the groups that it is
# chosen from. These constants were tuned by simulation.
_MOST_AT_ALPHA = 100  # for one group on the list, alpha falls in proportion above this many
_MOST_AT_JOINT_ALPHA = 10  # for the whole list, it falls with the cube above this many
_MOST_PER_ROW = 4  # with more groups, the best few fit any y
_NO_BETTER_THAN_CHANCE = 0.5  # as the p-value of all groups together

_SHORTLIST_NOTE = (
    "This round fitted only the kept groups and a shortlist, so the others have importance 0."
)
_FAILED = "No shortlist of weak groups was tested, since the model needs the other columns: {}"


class AllRelevantSelector(RefittingSelector):
    """Keep every feature that carries signal, even if others carry the same.

    It asks the question of Boruta, in a few rounds of cross-validation. Correlated columns are
    tested as one group. Each round confirms the groups whose held-out permutation importance is
    significant. These are then shuffled in the training data too, so that the next round can find
    those that they hid. When a round confirms nothing, the best of the rest are tested in a model
    of their own. The rule is a heuristic, with no proven error rate.

    ``n_repeats``, ``max_samples``, ``tol``, ``sampler`` and ``algorithm`` are those of
    ``permutation_importance``, for each held-out part.

    Parameters
    ----------
    estimator : estimator
        The model. It is cloned.
    alpha : float, default=0.01
        Confirm a group whose Benjamini-Hochberg p-value is at most this, or five times this if
        ``groups`` has under 20 labels. Under 5 labels, a t-test over the folds gives the p-values.
        A group is also confirmed if its importance is over three times the size of the most
        negative one, and the plain p-values of it and of all open groups together are at most 0.05.
    max_rounds : int, default=10
        Stop after this many rounds, with a warning if the last still confirmed a group. The tests
        that follow a round which confirmed nothing do not count.
    always_keep : list, optional
        Columns or groups, by name or position, that are in every fit and in the selection. They
        are never shuffled, so a feature that only repeats them may be dropped.
    feature_groups : "auto", list, dict, function or None, default="auto"
        Columns that are kept or dropped together. Those in no group stand alone, and groups may
        not overlap. ``"auto"`` gathers the clusters whose association is beyond chance, and
        reaches rows / (rows + columns), held between 0.3 and 0.9. So a long table has only its
        near copies joined. Below 0.7, a cluster must also stand apart from the other columns.
    scoring : "auto", str, scorer or None, default="auto"
        One metric. ``"auto"`` is as in ``PermutationImportance``.
    cv : None, int, splitter or iterable of splits
        A count, 5 by default, gives the default folds of ``PermutationImportance``, which are
        drawn again for each round.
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

    def _groups(self, data: Dataset) -> Groups:
        if not (isinstance(self.feature_groups, str) and self.feature_groups == "auto"):
            return super()._groups(data)
        table = data.table
        columns = resolve_groups(None, table, data.names)
        always_kept, candidates = set_apart(self.always_keep, columns, self.estimator, data)
        # With many rows for each column, a round can tell correlated columns apart.
        least = min(max(table.n_rows / (table.n_rows + table.n_columns), _LOOSEST), NEAR_COPY)
        n_labels = None if data.labels is None else data.labels.n_labels
        clusters = find_clusters(table, candidates, least=least, n_labels=n_labels)
        clusters += [[name] for name in always_kept]
        members = [np.concatenate([columns[name] for name in cluster]) for cluster in clusters]
        return dict(zip(unique_names(map(name_group, clusters)), members, strict=True))

    def _select(self, job: SelectionJob) -> tuple[dict[str, int], dict[str, Any]]:
        job = replace(job, refits=job.refits.expecting(_USUAL_MEASUREMENTS))
        rounds = _play_rounds(job, self.alpha, self.max_rounds)
        deliver(rounds.results[:1])  # in later rounds, all importances may be 0

        if len(rounds.results) - 1 not in rounds.confirmed.values():
            job = replace(job, refits=job.refits.after(rounds.results[0]))
            _confirm_by_shortlist(job, rounds, self.alpha)
        elif len(rounds.confirmed) < len(job.groups):
            warn(
                f"The last of max_rounds={self.max_rounds} rounds still confirmed features, so "
                "more may be hidden. Raise max_rounds."
            )

        order = rounds.best_first()
        dropped = order[len(rounds.confirmed) :]
        ranks = dict.fromkeys(rounds.confirmed, 1)
        ranks |= {name: rank for rank, name in enumerate(dropped, 2)}
        return ranks, {"rounds_": rounds.results, "confirmed_": rounds.confirmed, "order_": order}

    def _order_of_old_fit(self) -> list[str]:
        return _Rounds(self.rounds_, self.confirmed_).best_first()

    def plot(self, ax: Any = None) -> Any:
        """Draw each group's importance in the round that decided it, and return the axes."""
        check_is_fitted(self)
        rounds = _Rounds(self.rounds_, self.confirmed_)
        means = rounds.when_decided([result.importances_mean for result in self.rounds_])
        bounds = None
        if all(result.standard_error is not None for result in self.rounds_):
            bounds = rounds.when_decided([result.confidence_interval() for result in self.rounds_])
        return draw_rounds(self.rounds_[0], means, bounds, self.confirmed_, ax)


@dataclass
class _Rounds:
    """The results so far, each with all groups, and the round that confirmed each kept group."""

    results: list[ImportanceResult] = field(default_factory=list)
    confirmed: dict[str, int] = field(default_factory=dict)
    joint_p_value: float = np.nan  # of all groups together, in the first round

    @property
    def has_signal(self) -> bool:
        return bool(self.confirmed) or self.joint_p_value <= _PLAIN_ALPHA

    def add(self, result: ImportanceResult, passed: Iterable[str]) -> None:
        for name in passed:
            self.confirmed[name] = len(self.results)
        self.results.append(result)

    def when_decided(self, by_round: Sequence[Array]) -> Array:
        """Pick each group's value in the round that confirmed it, or else that confirmed none."""
        fruitless = set(range(len(self.results))) - set(self.confirmed.values())
        last = min(fruitless, default=len(self.results) - 1)
        deciding = [self.confirmed.get(name, last) for name in self.results[0].names]
        return np.array(by_round)[deciding, np.arange(len(deciding))]

    def best_first(self) -> list[str]:
        """Sort the kept groups by round and then by importance. The dropped ones follow."""
        names = self.results[0].names
        kept_in = np.array([self.confirmed.get(name, len(self.results)) for name in names])
        means = self.when_decided([result.importances_mean for result in self.results])
        return [names[k] for k in np.lexsort([-means, kept_in])]


def _play_rounds(job: SelectionJob, alpha: float, max_rounds: int) -> _Rounds:
    """Go on until a round confirms nothing, no group is open, or ``max_rounds`` is reached."""
    names = list(job.groups)
    n_rows = job.cv.data.table.n_rows
    labels = job.cv.data.labels
    if labels is not None and labels.n_labels < _FEW_LABELS:
        alpha *= _FEW_LABELS_ALLOWANCE
    rounds = _Rounds()
    p_values = np.ones(len(names))  # a confirmed group keeps the one that confirmed it
    is_open = np.ones(len(names), dtype=bool)
    for _ in range(max_rounds):
        # tol is relative to the largest importance, which must not be that of all groups.
        together = is_open & (job.refits.options.tol is None)
        result, joint_p_value = _measure(job, np.ones_like(is_open), together)
        if not rounds.results:
            rounds.joint_p_value = joint_p_value
        p_values[is_open] = _p_values(result)[is_open]
        is_new = correct(p_values, "bh") <= alpha
        if joint_p_value <= _PLAIN_ALPHA:
            is_new |= _is_above_floor(result.importances_mean) & (p_values <= _PLAIN_ALPHA)
        new = [names[k] for k in np.flatnonzero(is_open & is_new)]
        is_open &= ~is_new
        rounds.add(result, new)
        if not new or not is_open.any():
            break
        refits = job.refits.after(result)
        for name in new:
            refits = _with_shuffled(refits, job.groups[name], job.rng.permutation(n_rows))
        job = replace(job, refits=refits)
    return rounds


def _is_above_floor(means: Array) -> Array:
    """Mark the groups that are far above the worst that noise does."""
    return means > -_FLOORS * means.min(initial=0, where=np.isfinite(means))


def _with_shuffled(refits: Refits, columns: Array, donors: Array) -> Refits:
    """Give each row its donor's values in these columns, for the fits too."""
    data = refits.trainer.data
    move = Move(columns, np.arange(data.table.n_rows), donors)
    shuffled = replace(data, table=as_table(data.table.mix([move])))
    return replace(refits, trainer=replace(refits.trainer, data=shuffled))


def _confirm_by_shortlist(job: SelectionJob, rounds: _Rounds, alpha: float) -> None:
    """Look for weak groups that are lost among many useless ones.

    A small forest seldom tries a given one of 500 columns, so one round says little about it. The
    rounds together still put it near the top, and a model of only the top groups can use it. The
    kept groups are not shuffled here: they explain part of y, which sharpens the test.
    """
    names = list(job.groups)
    is_kept = np.array([name in rounds.confirmed for name in names])
    size = len(names) - len(rounds.confirmed)
    is_too_wide = size > _MOST_PER_ROW * job.cv.data.table.n_rows
    is_hopeless = is_too_wide or rounds.joint_p_value > _NO_BETTER_THAN_CHANCE
    if size < _LEAST_OPEN or (is_hopeless and not rounds.has_signal):
        return
    limit = alpha * min(1, _MOST_AT_ALPHA / size)
    joint_limit = alpha * (_MOST_AT_JOINT_ALPHA / size) ** 3
    pooled = np.sum([result.importances_mean for result in rounds.results], axis=0)

    while True:
        size //= _NARROWING
        if size < _LEAST_OPEN:
            size = _SHORTLIST
        in_doubt = np.flatnonzero(~is_kept & (pooled > 0))
        is_listed = np.zeros(len(names), dtype=bool)
        is_listed[in_doubt[np.argsort(-pooled[in_doubt], kind="stable")[:size]]] = True
        if not is_listed.any():
            return
        try:
            together = is_listed & (not rounds.has_signal)
            result, joint_p_value = _measure(job, is_kept | is_listed, together)
        except Exception as error:  # the rounds have worked, so the cause is the missing columns
            rounds.results[-1].notes.append(_FAILED.format(error))
            return
        pooled += result.importances_mean
        if size > _SHORTLIST:
            continue

        passed = is_listed & (_p_values(result) <= limit)
        if not passed.any() or not (rounds.has_signal or joint_p_value <= joint_limit):
            return
        result.notes.append(_SHORTLIST_NOTE)
        rounds.add(result, [names[k] for k in np.flatnonzero(passed)])
        is_kept |= passed


def _measure(job: SelectionJob, fitted: Array, together: Array) -> tuple[ImportanceResult, float]:
    """Fit and measure some groups, in new folds. Both arrays mark groups.

    Return a result with all groups, and the p-value of those that are also shuffled ``together``,
    which is NaN if there are none.
    """
    names = list(job.groups)
    groups = {names[k]: job.groups[names[k]] for k in np.flatnonzero(fitted)}
    if together.any():
        joint = {names[k]: job.groups[names[k]] for k in np.flatnonzero(together)}
        groups[unique_names([*names, "all open groups"])[-1]] = columns_of(joint)
    result = job.refits.cross_validate(groups, job.cv.draw(job.rng), job.rng, job.run)
    joint_p_value = _p_values(result)[-1] if together.any() else np.nan
    everything = {name: columns.tolist() for name, columns in job.groups.items()}
    return pick_groups([result], everything), joint_p_value


def _p_values(result: ImportanceResult) -> Array:
    """Without errors, as with only a few labels in ``groups``, each fold counts once."""
    n_folds = len(result.folds)
    if result.standard_error is not None or n_folds < 2:
        return result.p_values()
    means = np.array([fold.importances_mean for fold in result.folds])
    errors = means.std(axis=0, ddof=1) / np.sqrt(n_folds)
    return t_p_values(means.mean(axis=0), errors, np.full(len(errors), n_folds - 1))


AllRelevantSelector.__module__ = "permimp"
