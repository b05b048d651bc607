"""Permutation importance on each member's out-of-bag rows."""

from typing import Any

from permimp._algorithms import ALGORITHMS
from permimp._data import Dataset
from permimp._engine.inputs import CheckedInputs
from permimp._engine.out_of_bag import measure_out_of_bag
from permimp._engine.reporting import deliver
from permimp._models.bagging import check_bagged
from permimp._utils.checks import check_choice, check_count, check_share
from permimp._utils.seeds import as_random_state
from permimp._utils.workers import Workers


def oob_importance(
    estimator: Any,
    X: Any,
    y: Any,
    *,
    scoring: Any = None,
    n_repeats: int = 1,
    conditional: float | None = None,
    sample_weight: Any = None,
    feature_groups: Any = None,
    feature_names: Any = None,
    algorithm: str = "auto",
    n_jobs: int | None = None,
    random_state: Any = None,
    verbose: int = 0,
) -> Any:
    """Shuffle within each member's out-of-bag rows, and score that member there.

    A member whose score is undefined on its rows is skipped. ``scoring="roc_auc"`` suits
    unbalanced classes. The other arguments are those of ``permutation_importance``.

    Parameters
    ----------
    estimator : estimator
        A fitted forest or bagging ensemble, alone or last in a Pipeline.
    X, y : array-like
        The rows that it was trained on, in the same order.
    conditional : float, optional
        Shuffle only within the grid that each tree makes on the columns associated with the group:
        those whose test has 1 - p above this number, such as 0.95. The test is Spearman's. For a
        column that the trees take as categories, it is Kruskal and Wallis's or chi-squared.

    Returns
    -------
    ImportanceResult
        With one column per member, and no p-values. For several metrics, a dict of them.
    """
    check_count("n_repeats", n_repeats)
    check_choice("algorithm", algorithm, ALGORITHMS)
    if conditional is not None:
        check_share("conditional", conditional)
    data = Dataset.check(X, y, sample_weight, feature_names)
    inputs = CheckedInputs.of(estimator, data, scoring, feature_groups, Workers(n_jobs, verbose))
    check_bagged(inputs.model.core)
    rng = as_random_state(random_state)
    results = measure_out_of_bag(inputs, n_repeats, rng, conditional, algorithm)
    return deliver(results, scoring)
