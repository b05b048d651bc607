"""The selector that finds the fewest groups that score as well as any."""

import math
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
from sklearn.utils.validation import check_is_fitted

from permimp._data import Groups
from permimp._engine.reporting import deliver
from permimp._estimators.curve import FoldCurve, choose_size
from permimp._estimators.refitting import RefittingSelector, Search
from permimp._refitting.folds import Folds
from permimp._refitting.refits import Refits
from permimp._results.charts.selection import draw_curve
from permimp._results.importance import ImportanceResult
from permimp._utils.arrays import Array
from permimp._utils.checks import check_count, is_integer
from permimp._utils.seeds import draw_seed


class RecursiveSelector(RefittingSelector):
    """Find the fewest features that score as well as any, by recursive feature elimination.

    It does the job of ``RFECV`` for any model and any X, with held-out permutation importance in
    place of the model's own. Each fold drops the least important groups step by step, and scores
    each size on rows that never ranked a group. One more elimination, which ranks by all folds,
    then stops at the chosen size.

    ``n_repeats``, ``sampler`` and ``algorithm`` are those of ``permutation_importance``.

    Parameters
    ----------
    estimator : estimator
        The model. It is cloned.
    n_features_to_select : "smallest", "best" or int, default="smallest"
        How many groups to keep: the fewest within one standard error of the best score, those
        with the best score, or a count.
    step : float or int, default=0.2
        The share of the remaining groups to drop at each step, and at least one. An integer is a
        count.
    feature_groups : list, dict or function, optional
        Columns that are kept or dropped together, and counted as one. Those in no group stand
        alone, and groups may not overlap.
    scoring : "auto", str, scorer or None, default="auto"
        One metric. ``"auto"`` is log loss for a classifier with probabilities, and else the
        model's own ``score``.
    cv : None, int, splitter or iterable of splits
        A count, 5 by default, gives shuffled folds. To find the size, the training rows of each
        fold are split again, by the same splitter's last split. With a list of splits, the last
        fifth of them is set aside, in each class for a classifier.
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
    _choice: tuple[int, str]  # the number of groups on the curve, and the name of its metric

    def __init__(
        self,
        estimator: Any,
        *,
        n_features_to_select: int | str = "smallest",
        step: float = 0.2,
        feature_groups: Any = None,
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
        self.n_features_to_select = n_features_to_select
        self.step = step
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
        check_count("n_features_to_select", self.n_features_to_select, also=("smallest", "best"))
        step = self.step
        if not (step >= 1 if is_integer(step) else isinstance(step, Real) and 0 < float(step) < 1):
            raise ValueError(
                f"step must be a share in (0, 1) or an integer of at least 1; got {step!r}."
            )

    def _sizes(self, most: int, least: int) -> list[int]:
        """List the numbers of groups along an elimination, from ``most`` down to ``least``."""
        sizes = [most]
        while sizes[-1] > least:
            dropped = self.step if is_integer(self.step) else self.step * sizes[-1] + 1e-9
            sizes.append(max(least, sizes[-1] - max(1, math.floor(dropped))))
        return sizes

    def _select(self, search: Search) -> tuple[dict[str, int], dict[str, Any]]:
        groups, size = search.groups, self.n_features_to_select
        if not isinstance(size, str) and size > len(groups):
            raise ValueError(
                f"n_features_to_select={size} is more than the {len(groups)} groups of columns "
                f"(n_features={len(search.refits.trainer.data.names)}). Lower it."
            )
        folds = search.splitter.draw(search.rng)
        search.refits.check([test for _, test in folds])
        evidence: dict[str, Any] = {"cv_results_": None, "_choice": None}
        if isinstance(size, str):
            evidence = self._find_size(search, folds, size)
            size = evidence["_choice"][0]

        sizes = self._sizes(len(groups), int(size))
        ranks: dict[str, int] = {}
        for step, count in enumerate(sizes[1:]):
            result = search.refits.cross_validate(groups, folds, search.rng, search.run)
            if step == 0:
                deliver([result], several=False)
            ranks |= dict.fromkeys(groups, len(sizes) - step)
            groups = _best(groups, result, count)
        return ranks | dict.fromkeys(groups, 1), evidence

    def _find_size(self, search: Search, folds: Folds, rule: str) -> dict[str, Any]:
        """The final elimination ranks by every row, so its own scores would be too good."""
        sizes, rng = self._sizes(len(search.groups), 1), search.rng
        tasks = [
            (*search.splitter.split_again(train, rng), test, draw_seed(rng))
            for train, test in folds
        ]
        search.refits.check([rank for _, rank, _, _ in tasks])
        curves = search.run(partial(_eliminate, search.refits, search.groups, sizes), tasks)
        scores = np.array([curve.scores for curve in curves])
        cv_results = {
            "n_features": np.array(sizes[::-1]),
            "mean_test_score": scores.mean(axis=0),
            "std_test_score": scores.std(axis=0),
        }
        size = sizes[::-1][choose_size(curves, rule)]
        return {"cv_results_": cv_results, "_choice": (size, curves[0].scoring)}

    def plot(self, ax: Any = None) -> Any:
        """Draw the held-out score against the size, mark the choice, and return the axes."""
        check_is_fitted(self)
        if not hasattr(self, "cv_results_"):
            raise ValueError(
                "There is no curve to draw, since n_features_to_select was a count. Fit with "
                '"smallest" or "best", or read ranking_.'
            )
        return draw_curve(self.cv_results_, *self._choice, self.n_features_in_, ax)


def _best(groups: Groups, result: ImportanceResult, count: int) -> Groups:
    """Keep the most important groups, best first, so that the last ranking breaks any tie."""
    order = np.argsort(-result.importances_mean, kind="stable")
    return {result.names[k]: groups[result.names[k]] for k in order[:count]}


def _eliminate(
    refits: Refits, groups: Groups, sizes: list[int], task: tuple[Array, Array, Array, int]
) -> FoldCurve:
    """Walk down the sizes in one fold, which has rows to fit on, to rank on and to score on."""
    train, rank, test, seed = task
    rng, metrics = np.random.RandomState(seed), []
    for count in [*sizes[1:], 0]:
        fitted = refits.fit(groups, train)
        metric, rows = refits.score(fitted, test)
        metrics.append(metric)
        if count:
            groups = _best(groups, refits.measure(fitted, groups, rank, draw_seed(rng)), count)
    return FoldCurve.of(metrics[::-1], rows)


RecursiveSelector.__module__ = "permimp"
