"""Permutation importance for the good candidates of a finished search, on its own folds."""

import copy
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, Self

import numpy as np
from sklearn import get_config
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import check_cv
from sklearn.utils import resample

from permimp._data import Dataset, resolve_groups
from permimp._engine.inputs import CheckedInputs, ShuffleOptions
from permimp._engine.reporting import come_by_name, deliver
from permimp._refitting.fitting import Trainer, check_refittable, is_classifier
from permimp._refitting.folds import Folds, is_count, make_folds, split_target
from permimp._refitting.loop import Runner
from permimp._refitting.refits import Refits, cross_validate_each
from permimp._results.comparison import Comparison
from permimp._scoring.binding import Scoring
from permimp._scoring.resolve import is_auto
from permimp._utils.arrays import Array
from permimp._utils.checks import is_collection, is_integer
from permimp._utils.errors import listing
from permimp._utils.rounding import SCORE_SLACK, SCORES
from permimp._utils.seeds import as_random_state, clone_model, draw_seed, make_cloneable
from permimp._utils.workers import Workers

_MOST_CANDIDATES = 10  # for "auto"
_LONGEST_FLOAT = 7  # letters, in a name
_REFITS = 2  # of each fold. A model that always scores the same in them is not random

_NEW_FOLDS = (
    "The search's own folds cannot be made again, so these are new ones of the same kind, and the "
    "baseline differs from mean_test_score. To keep them, give the splitter an integer "
    "random_state, and a halving search too."
)
_SAME_ROWS = (
    "Pass the X and y that the search was fitted on, in the same order, with the same groups, "
    "sample_weight and params. To measure the best model on other rows, use "
    "permutation_importance(search, X, y)."
)


def search_importance(
    search: Any,
    X: Any,
    y: Any = None,
    *,
    candidates: Any = "auto",
    scoring: Any = None,
    n_repeats: int | str = 5,
    groups: Any = None,
    sample_weight: Any = None,
    params: Mapping[str, Any] | None = None,
    feature_groups: Any = None,
    feature_names: Any = None,
    sampler: Any = None,
    tol: float | None = None,
    max_time: float | None = None,
    algorithm: str = "auto",
    n_jobs: int | None = None,
    random_state: Any = None,
    verbose: int = 0,
) -> Any:
    """Measure what the good candidates of a finished search rely on, and how far they disagree.

    Each candidate is fitted on the search's own folds and measured on the held-out parts. All get
    the same folds and donors, and the search is not run again. The arguments that are not listed
    here are those of ``permutation_importance``.

    Parameters
    ----------
    search : estimator
        A fitted ``GridSearchCV``, ``RandomizedSearchCV`` or halving search, or any object with
        their ``cv_results_`` and ``estimator``. ``refit=False`` is fine.
    X, y : array-like
        The rows that the search was fitted on, in the same order.
    candidates : "auto", int or list of int, default="auto"
        ``"auto"`` takes the best and those within one standard error of it, at most 10. A count
        takes the top ones, and a list holds positions in ``cv_results_``. One that failed is never
        taken. A halving search's are from its last round, or for a list from any one round.
    scoring : str, scorer, list or dict, optional
        By default, or with ``"auto"``, the search's metric: of several, the one that ``refit``
        names, or else the first. The candidates are always chosen by a metric of the search.
    groups, sample_weight : array-like, optional
        As given to the search's ``fit``. They count in the intervals and the scores too.
    params : dict, optional
        The other keywords that the search's ``fit`` was given.
    max_time : float, optional
        Seconds for measuring all the candidates. The fits are not counted.

    Returns
    -------
    Comparison
        One result for each candidate, best first, named by the parameters that differ. For several
        metrics in ``scoring``, a dict of comparisons by name.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.linear_model import Ridge
    >>> from sklearn.model_selection import GridSearchCV
    >>> from permimp import search_importance
    >>> X, y = load_diabetes(return_X_y=True, as_frame=True)
    >>> search = GridSearchCV(Ridge(), {"alpha": [0.001, 0.1, 10]}).fit(X, y)
    >>> study = search_importance(search, X, y, random_state=0)
    >>> list(study)
    ['alpha=0.001', 'alpha=0.1']
    >>> study.summary().set_index("feature").loc["s1", ["lowest", "highest"]].round(1).tolist()
    [0.0, 0.4]
    """
    options = ShuffleOptions(
        n_repeats=n_repeats, sampler=sampler, tol=tol, max_time=max_time, algorithm=algorithm
    )
    workers = Workers(n_jobs, verbose)
    rng = as_random_state(random_state)
    if is_auto(scoring):
        scoring = None
    record = _Record.of(search, scoring)
    chosen = record.choose(candidates)

    params = dict(params or {})
    groups = params.pop("groups", groups)
    sample_weight = params.pop("sample_weight", sample_weight)
    data = Dataset.check(X, y, sample_weight, feature_names, groups=groups)
    _check_columns(search, data)
    measured = resolve_groups(feature_groups, data.table, data.names)
    folds, are_own = _replay_folds(search, data, chosen[0], draw_seed(rng))

    options = options.for_one_of(len(chosen), pooled=False)
    all_columns = {"all": np.arange(data.table.n_columns)}
    metrics = record.scoring if scoring is None else scoring
    refits = []
    for position in chosen:
        trainer = Trainer.of(record.estimator(position), data, params)
        one = Refits.of(trainer, metrics, options, measured, all_columns)
        refits.append(replace(one, scores_parts_alone=True).expecting(len(chosen) * len(folds)))

    with Runner.open(workers) as run:
        # The best candidate is fitted first, so that other rows are refused before the long work.
        models: list[Sequence[Any]] = [()] * len(chosen)
        if are_own:
            models[0] = refits[0].fit_each(folds, run)
            _check_rows(record, chosen[0], refits[0].trainer, folds, models[0])
        by_candidate = cross_validate_each(refits, measured, folds, rng, run, models)

    if scoring is None:
        by_candidate = [[record.pick(results, "scoring")] for results in by_candidate]
    deliver(by_candidate[0])  # only the best one's warnings: a worse one may well use no column
    comparisons = {}
    for results in zip(*by_candidate, strict=True):
        if not are_own:
            results = tuple(replace(each, notes=[*each.notes, _NEW_FOLDS]) for each in results)
        named = dict(zip(record.names(chosen), results, strict=True))
        comparisons[results[0].scoring] = Comparison(named, _of_search=True)
    if scoring is not None and come_by_name(by_candidate[0], scoring):
        return comparisons
    return comparisons.popitem()[1]


@dataclass(frozen=True)
class _Record:
    """What a search has recorded of its candidates, by one of its metrics."""

    search: Any
    metric: str  # as in the keys of ``cv_results_``

    @classmethod
    def of(cls, search: Any, scoring: Any) -> Self:
        kind = type(search).__name__
        if kind.endswith("SearchCV") and not hasattr(search, "cv_results_"):
            raise NotFittedError(f"This {kind} is not fitted yet. Call its fit first.")
        results = getattr(search, "cv_results_", {})
        metrics = [key[len("mean_test_") :] for key in results if key.startswith("mean_test_")]
        if not (hasattr(search, "estimator") and "params" in results and metrics):
            raise TypeError(
                "search must be a fitted search, such as GridSearchCV, with an estimator and the "
                f"params and scores of its cv_results_; got {kind}. For one model, "
                "use permutation_importance, or PermutationImportance for folds."
            )
        wishes = [getattr(search, "refit", None), scoring, metrics[0]]
        return cls(search, next(w for w in wishes if isinstance(w, str) and w in metrics))

    @property
    def scoring(self) -> Any:
        """The metric, as the argument of that name takes it."""
        scoring = getattr(self.search, "scoring", None)
        if isinstance(scoring, Mapping):
            return {self.metric: scoring[self.metric]}
        return self.metric if is_collection(scoring) else scoring

    def pick(self, outcomes: Sequence[Any], field: str) -> Any:
        """Find the metric among the outcomes of a scorer that may have returned a dict."""
        return next((each for each in outcomes if getattr(each, field) == self.metric), outcomes[0])

    def column(self, name: str) -> Array:
        return np.asarray(self.search.cv_results_[f"{name}_test_{self.metric}"], dtype=float)

    def fold_scores(self) -> Array:
        """Return the scores as candidates × folds. Another library's search may have no folds."""
        columns: list[Array] = []
        while f"split{len(columns)}_test_{self.metric}" in self.search.cv_results_:
            columns.append(self.column(f"split{len(columns)}"))
        return np.reshape(columns, (len(columns), len(self.column("mean")))).T

    def estimator(self, position: int) -> Any:
        settings = self.search.cv_results_["params"][position]
        copies = {name: clone(make_cloneable(v), safe=False) for name, v in settings.items()}
        estimator = clone_model(self.search.estimator).set_params(**copies)
        check_refittable(estimator)
        return estimator

    def choose(self, candidates: Any) -> list[int]:
        """Return positions in ``cv_results_``: the search's own choice, and then by score."""
        means = self.column("mean")
        rounds = np.asarray(self.search.cv_results_.get("iter", np.zeros(len(means))))
        failed = self._failed()
        best = getattr(self.search, "best_index_", None)
        ranked = sorted(np.flatnonzero(~failed).tolist(), key=lambda k: (k != best, -means[k]))
        if is_collection(candidates):
            listed = _check_positions(list(candidates), failed, rounds)
            return [position for position in ranked if position in listed]

        ranked = [position for position in ranked if rounds[position] == rounds.max()]
        if not ranked:
            raise ValueError(
                'Every candidate of the search failed. To see why, fit it with error_score="raise".'
            )
        if is_integer(candidates) and candidates >= 1:
            return ranked[:candidates]
        if candidates != "auto":
            raise ValueError(
                'candidates must be "auto", a count of at least 1, or a list of positions in '
                f"cv_results_; got {candidates!r}."
            )
        scores = self.fold_scores()[ranked[0]]
        error = scores.std(ddof=1) / np.sqrt(len(scores)) if len(scores) > 1 else 0
        good = [position for position in ranked if means[position] >= means[ranked[0]] - error]
        return good[:_MOST_CANDIDATES]

    def _failed(self) -> Array:
        failed = ~np.isfinite(self.column("mean"))
        error_score = getattr(self.search, "error_score", None)
        if isinstance(error_score, Real):
            marked = failed | (self.fold_scores() == error_score).any(axis=1)
            if not marked.all():  # if all have it, it is a real score, such as an F1 of 0
                return marked
        return failed

    def names(self, chosen: list[int]) -> list[str]:
        """Name the candidates by the parameters in which they differ. One alone shows them all."""
        settings = [self.search.cv_results_["params"][position] for position in chosen]
        keys = list(dict.fromkeys(key for setting in settings for key in setting))
        texts = {key: _value_texts(key, settings) for key in keys}
        keys = [key for key in keys if len(set(texts[key])) > 1] or keys
        ends = Counter(key.rpartition("__")[2] for key in keys)

        parts: list[list[str]] = [[] for _ in chosen]
        for key in keys:
            end = key.rpartition("__")[2]  # "svc__C" is "C", unless another step has a C too
            for own, text in zip(parts, texts[key], strict=True):
                if text is not None:
                    own.append(f"{end if ends[end] == 1 else key}={text}")
        names = [", ".join(own) or type(self.search.estimator).__name__ for own in parts]
        return [
            name if names.count(name) == 1 else f"{name} (candidate {position})"
            for name, position in zip(names, chosen, strict=True)
        ]


def _value_texts(key: str, settings: list[dict[str, Any]]) -> list[str | None]:
    """Write each candidate's value of a parameter, if it has one: briefly, if they stay apart."""
    whole = [" ".join(str(each[key]).split()) if key in each else None for each in settings]
    brief = [_briefly(each[key]) if key in each else None for each in settings]
    return brief if len(set(brief)) == len(set(whole)) else whole


def _briefly(value: Any) -> str:
    if isinstance(value, float) and len(str(value)) > _LONGEST_FLOAT:
        return f"{value:.3g}"
    if hasattr(value, "get_params"):
        return type(value).__name__
    return " ".join(str(getattr(value, "__name__", value)).split())


def _check_positions(positions: list[Any], failed: Array, rounds: Array) -> list[int]:
    are_valid = all(is_integer(k) and 0 <= k < len(failed) for k in positions)
    if not (positions and are_valid and len(set(positions)) == len(positions)):
        raise ValueError(
            f"A list as candidates must hold distinct positions in cv_results_, from 0 to "
            f"{len(failed) - 1}; got {positions!r}."
        )
    if failed[positions].any():
        raise ValueError(
            f"The candidates {listing([int(k) for k in positions if failed[k]])} failed in the "
            'search. Leave them out, or to see why, fit it with error_score="raise".'
        )
    if np.ptp(rounds[positions]):
        raise ValueError(
            "These candidates are from different rounds of the halving search, so they cannot be "
            'compared. Choose some with the same cv_results_["iter"].'
        )
    return positions


def _replay_folds(search: Any, data: Dataset, position: int, seed: int) -> tuple[Folds, bool]:
    """Return the folds of a candidate, and whether they are the very ones that the search had."""
    cv: Any = getattr(search, "cv", None)
    if is_count(cv):  # scikit-learn's rule, not our own
        cv = check_cv(cv, split_target(data), classifier=is_classifier(search.estimator))
    elif not hasattr(cv, "split") and iter(cv) is cv:
        raise ValueError(
            "The search's cv is a generator that it has used up. Set its cv to a list of the same "
            "splits, or to the splitter itself. The search need not be fitted again."
        )
    shuffles = hasattr(cv, "random_state") and getattr(cv, "shuffle", True)
    are_own = hasattr(search, "cv")
    if shuffles and not is_integer(cv.random_state):
        cv = copy.copy(cv)
        cv.random_state = seed
        are_own = False

    params = {} if data.labels is None else {"groups": data.labels.values}
    try:
        folds = make_folds(cv, search.estimator, data, params)
    except IndexError:
        raise ValueError(f"The search's folds reach beyond the rows of X. {_SAME_ROWS}") from None
    again = make_folds(cv, search.estimator, data, params)  # a splitter may be random in secret
    are_own &= all(np.array_equal(a[1], b[1]) for a, b in zip(folds, again, strict=False))

    if getattr(search, "resource", None) == "n_samples":
        share = search.cv_results_["n_resources"][position] / data.table.n_rows
        if share > 1:
            raise ValueError(f"X has fewer rows than the search has used. {_SAME_ROWS}")
        if is_integer(search.random_state):
            seed = search.random_state
        elif share < 1:
            are_own = False
        folds = [(_sample(a, share, seed), np.sort(_sample(b, share, seed))) for a, b in folds]
    return folds, are_own


def _sample(rows: Array, share: float, seed: int) -> Array:
    """Take some rows of a fold, as a round of a halving search does."""
    return resample(rows, replace=False, random_state=seed, n_samples=int(share * len(rows)))


def _check_columns(search: Any, data: Dataset) -> None:
    n_columns = getattr(search, "n_features_in_", data.table.n_columns)
    if data.table.is_matrix and n_columns != data.table.n_columns:
        raise ValueError(
            f"X has {data.table.n_columns} columns, but the search had {n_columns}. {_SAME_ROWS}"
        )


def _check_rows(
    record: _Record, position: int, trainer: Trainer, folds: Folds, models: Sequence[Any]
) -> None:
    """Refuse rows on which a candidate, though it is not random, misses the search's scores."""
    expected = record.fold_scores()[position]
    data = trainer.data
    # With routing, the scorer may have had some of the params, which we cannot give it.
    if len(expected) != len(folds) or (trainer.params and get_config()["enable_metadata_routing"]):
        return

    def score(model: Any, part: Dataset) -> float:
        inputs = CheckedInputs.of_groups(model, part, record.scoring, {}, Workers())
        metrics = Scoring(inputs.scorers, inputs.model, part).bind_unshuffled()
        return record.pick(metrics, "name").baseline

    def agree(ours: Any, theirs: Any) -> Any:
        return np.isclose(ours, theirs, rtol=SCORES.float32, atol=SCORE_SLACK)

    # Whether a search weights its scores depends on its version, and on how it got the weights.
    for scored in [data] if data.weights is None else [replace(data, weights=None), data]:
        parts = [scored.take(test) for _, test in folds]
        found = list(map(score, models, parts))
        if 2 * agree(found, expected).sum() >= len(folds):
            return
    for _ in range(_REFITS):
        for (train, _), part, first in zip(folds, parts, found, strict=True):
            if not agree(score(trainer.fit(train), part), first):
                return
    raise ValueError(
        f"These seem to be other rows than the search had: its best candidate scores "
        f"{np.mean(found):.4g} on them, and its mean_test_score is {expected.mean():.4g}. "
        + _SAME_ROWS
    )
