"""Permutation importance for each class, shop or month."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from permimp._data import Dataset, Table, as_array, find_named_column, label_codes
from permimp._data.dataset import split_by_label
from permimp._engine.errors import LEAST_ROWS, note_on_training_rows, without_errors
from permimp._engine.inputs import CheckedInputs, ShuffleOptions
from permimp._engine.measurement import check_baselines
from permimp._engine.reporting import deliver
from permimp._engine.shuffling import measure_shuffles
from permimp._results.importance import ImportanceResult
from permimp._scoring.binding import Scoring
from permimp._utils.checks import count_samples, is_integer
from permimp._utils.errors import listing, warn
from permimp._utils.seeds import draw_seed
from permimp._utils.workers import Workers
from permimp.samplers import Shuffle
from permimp.samplers._draws import TooFewRows

_MOST_NAMES = 20  # of segments, for each reason to leave them out


def segment_importance(
    estimator: Any,
    X: Any,
    y: Any,
    labels: Any,
    *,
    scoring: Any = None,
    n_repeats: int | str = 5,
    n_jobs: int | None = None,
    random_state: Any = None,
    sample_weight: Any = None,
    max_samples: float = 1.0,
    tol: float | None = None,
    max_time: float | None = None,
    feature_groups: Any = None,
    feature_names: Any = None,
    groups: Any = None,
    sampler: Any = None,
    intervals: bool | str = "auto",
    per_row: bool = False,
    algorithm: str = "auto",
    verbose: int = 0,
) -> dict[Any, Any]:
    """Measure permutation importance in each segment, such as a class, a shop or a month.

    A segment gets what ``permutation_importance`` gives for its rows alone. A segment of one class
    takes its donors from all rows, since its own would all point to the same class. The other
    arguments are those of ``permutation_importance``. ``max_samples`` and ``tol`` apply to each
    segment, and the segments share ``max_time``.

    Parameters
    ----------
    labels : array-like or str
        The segment of each row of X, or the name of the column of X that holds it. Rows
        are in one segment if their labels are equal. Missing labels make one segment too.

    Returns
    -------
    dict
        From each label to its ``ImportanceResult``, or for several metrics to a dict of them. A
        segment with under 5 rows, or whose score is undefined, is left out with a warning.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.linear_model import Ridge
    >>> from permimp import segment_importance
    >>> X, y = load_diabetes(return_X_y=True, as_frame=True, scaled=False)
    >>> model = Ridge().fit(X[:200], y[:200])
    >>> by_sex = segment_importance(model, X[200:], y[200:], "sex", random_state=0)
    >>> {sex: len(result.rows) for sex, result in by_sex.items()}
    {1.0: 125, 2.0: 117}
    """
    if isinstance(estimator, Mapping):
        raise TypeError(
            "segment_importance needs one fitted model, and got a dict. For the output of "
            "cross_validate, call permutation_importance with per_row=True, and then by(labels)."
        )
    options = ShuffleOptions(
        n_repeats=n_repeats,
        max_samples=max_samples,
        tol=tol,
        max_time=max_time,
        sampler=sampler,
        intervals=intervals,
        per_row=per_row,
        algorithm=algorithm,
    )
    data = Dataset.check(X, y, sample_weight, feature_names, groups=groups)
    workers = Workers(n_jobs, verbose)
    if np.isscalar(labels):
        labels = _labels_in(data.table, find_named_column(labels, data, "labels"))
    segments = split_by_label(labels, data.n_given)
    seed = draw_seed(random_state)
    inputs = CheckedInputs.of(estimator, data, scoring, feature_groups, workers.quiet)
    data = inputs.data
    # Check the call on all rows first. Its faults are errors, not reasons to leave segments out.
    options.check(inputs.scorers, len(inputs.groups), count_samples(max_samples, data.n_given))
    Scoring(inputs.scorers, inputs.model, data).bind_unshuffled()
    scorers = [scorer.for_classes(inputs.model.classes) for scorer in inputs.scorers]

    options = options.for_one_of(len(segments), pooled=False)
    note = note_on_training_rows(inputs, options)
    has_varied_y = not _has_one_class(data)
    results: dict[Any, Any] = {}
    left_out: dict[str, list[Any]] = {}
    for label, rows in workers.track(segments.items()):
        segment = replace(inputs, data=data.take(rows), scorers=scorers)
        donors = data.table if has_varied_y and _has_one_class(segment.data) else None
        try:
            measured = _measure_segment(segment, options, seed, donors)
        except TooFewRows as reason:
            left_out.setdefault(str(reason), []).append(label)
        else:
            results[label] = deliver(without_errors(measured, note), scoring)
    reasons = " ".join(f"{listing(names, _MOST_NAMES)}: {why}" for why, names in left_out.items())
    if not results:
        raise ValueError(f"No segment of labels can be measured. {reasons}")
    if left_out:
        warn(f"Some segments were left out. {reasons}")
    return results


def _labels_in(table: Table, j: int) -> Any:
    """A frame's integers come as floats if one is missing, so numbers are left in the frame."""
    values = table.column(j)
    return table.select(np.array([j])) if values.dtype.kind == "f" else values


def _has_one_class(data: Dataset) -> bool:
    """Tell whether all rows that count have the same y."""
    if isinstance(data.y, Mapping | None):
        return False
    y = as_array(data.y)
    y = y if data.weights is None else y[data.weights > 0]
    return len(y) > 0 and not label_codes(y).any()


def _measure_segment(
    segment: CheckedInputs, options: ShuffleOptions, seed: int, donors: Table | None
) -> list[ImportanceResult]:
    n_rows = segment.data.table.n_rows
    most = options.max_samples
    n_measured = int(min(most, n_rows) if is_integer(most) else most * n_rows)
    _check_score(segment, n_measured)
    if donors is not None and not isinstance(options.sampler, Shuffle | None):
        raise TooFewRows(
            "A segment of one class needs donors from all rows, which a sampler cannot give. Call "
            "permutation_importance with the sampler and per_row=True, and then by(labels)."
        )
    options = replace(options, max_samples=n_measured)
    return measure_shuffles(segment, options, seed, donors=donors)


def _check_score(segment: CheckedInputs, n_measured: int) -> None:
    """Raise ``TooFewRows`` if a segment has no score."""
    data = segment.data
    counted = np.ones(data.table.n_rows, bool) if data.weights is None else data.weights > 0
    if min(counted.sum(), n_measured) < LEAST_ROWS:
        raise TooFewRows(f"Under {LEAST_ROWS} rows count towards the score. Merge small segments.")
    for scorer in segment.scorers:
        needs_varied_y = scorer.facts is not None and scorer.facts.needs_varied_y
        if needs_varied_y and _has_one_class(data):
            raise TooFewRows(
                f"{scorer.name!r} is undefined where all rows have the same y. Choose a metric "
                'such as "neg_log_loss" or "neg_mean_squared_error".'
            )
    try:
        check_baselines(Scoring(segment.scorers, segment.model, data).bind_unshuffled())
    except (ValueError, ZeroDivisionError) as error:
        raise TooFewRows(f"The score is undefined ({error}).") from error
