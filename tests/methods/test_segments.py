"""Which rows make a segment, and where its donors come from."""

import numpy as np
import pytest
from helpers import make_data
from numpy.testing import assert_allclose
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.tree import DecisionTreeRegressor

from permimp import permutation_importance, segment_importance
from permimp._data import Dataset
from permimp.samplers import Blocks

X, y = make_data(n=60, p=3)
MODEL = Ridge().fit(X, y)
IDS = [2**60, 2**60 + 1, None] * 20

CONTAINERS = {
    "list": ("numpy", lambda _: [np.nan if label is None else label for label in IDS]),
    "nullable": ("pandas", lambda pd: pd.Series(IDS, dtype="Int64")),
    "extension array": ("pandas", lambda pd: pd.array(IDS, dtype="Int64")),
    "category": ("pandas", lambda pd: pd.Series(IDS, dtype="Int64").astype("category")),
    "frame": ("pandas", lambda pd: pd.DataFrame({0: pd.array(IDS, dtype="Int64")})),
    "polars": ("polars", lambda pl: pl.Series(IDS)),
    "arrow": ("pyarrow", lambda pa: pa.array(IDS)),
}


@pytest.mark.parametrize(("library", "make"), CONTAINERS.values(), ids=CONTAINERS)
def test_huge_ids_beside_a_missing_one_stay_apart(library, make):
    labels = make(pytest.importorskip(library))
    by = permutation_importance(MODEL, X, y, per_row=True).by(labels)
    for results in (by, segment_importance(MODEL, X, y, labels)):
        assert len(results) == 3
        assert results[2**60 + 1].rows.tolist() == list(range(1, 60, 3))
    with pytest.raises(ValueError, match="missing label in row 2"):
        Dataset.check(X, groups=labels)


def test_huge_ids_of_both_signs_as_groups():
    assert Dataset.check(X, groups=[2**63, 2**63 + 1, -1] * 20).labels.n_labels == 3


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_huge_ids_in_a_column_of_x(library):
    module, make = CONTAINERS["nullable" if library == "pandas" else library]
    module = pytest.importorskip(module)
    frame = module.DataFrame({"x": X[:, 0], "id": make(module)})
    results = segment_importance(lambda X: X["x"].to_numpy(), frame, y, "id", scoring="r2")
    assert len(results) == 3
    assert len(results[2**60].rows) == 20


@pytest.fixture(scope="module")
def classes():
    rows = np.random.RandomState(0).randn(1200, 2)
    labels = np.where(rows[:, 0] > 0.5, "rare", "usual")
    return LogisticRegression().fit(rows[:200], labels[:200]), rows[200:], labels[200:]


@pytest.mark.parametrize(
    ("scoring", "options"),
    [
        (None, {}),
        ("auto", {"n_repeats": "exact"}),
        ("auto", {"tol": 0.2}),
        (None, {"max_time": 60}),
        (None, {"max_samples": 200}),
    ],
)
def test_a_segment_of_one_class_takes_donors_from_all_rows(classes, scoring, options):
    whole = permutation_importance(*classes, scoring=scoring, n_repeats="exact", per_row=True)
    expected = whole.by(classes[2])
    results = segment_importance(*classes, classes[2], scoring=scoring, random_state=0, **options)
    assert list(results) == ["rare", "usual"]
    for label, result in results.items():
        truth = expected[label].importances_mean
        assert truth[0] > 0.2
        assert 0 < result.standard_error[0] < 0.2 * truth[0]
        assert abs(result.importances_mean[0] - truth[0]) < 3 * result.standard_error[0]
        if "n_repeats" in options:
            assert_allclose(result.importances_mean, truth, atol=1e-12)


def test_a_segment_of_one_class_takes_no_sampler(classes):
    with pytest.raises(ValueError, match="donors from all rows.*per_row=True"):
        segment_importance(*classes, classes[2], sampler=Blocks(5))


def test_segments_of_the_training_rows_get_no_errors():
    tree = DecisionTreeRegressor(max_depth=4, random_state=0).fit(X, y)
    for result in segment_importance(tree, X, y, np.arange(60) % 2).values():
        assert result.standard_error is None
        assert "held-out" in result.notes[-1]
