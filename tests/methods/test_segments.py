"""Which rows make a segment, and where its donors come from."""

import pytest
from helpers import make_data
from sklearn.linear_model import Ridge

from permimp import permutation_importance, segment_importance
from permimp._data import Dataset

X, y = make_data(n=60, p=3)
MODEL = Ridge().fit(X, y)
IDS = [2**60, 2**60 + 1, None] * 20

CONTAINERS = {
    "list": ("numpy", lambda np: [np.nan if label is None else label for label in IDS]),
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
