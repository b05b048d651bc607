"""What users pickled with any released version still opens, whole."""

import pickle
import re
from pathlib import Path

import pytest
from make import Slopes, data, describe
from make_all import COLUMNS
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

from permimp import PermutationImportance, permutation_importance

FILES = sorted(Path(__file__).parent.glob("stored/*.pickle"))
WITH_ATTRIBUTIONS = [file for file in FILES if not file.stem.startswith("0.1.")]
WITH_COMPARISONS = [file for file in FILES if not file.stem.startswith(("0.1.", "0.2.", "0.3."))]
X, y = data()


def assert_facts(found, expected):
    assert found.keys() == expected.keys()
    for key, value in expected.items():
        if key == "folds":
            for pair in zip(found[key], value, strict=True):
                assert_facts(*pair)
        elif key in ("names", "groups"):
            assert found[key] == value
        else:
            assert_allclose(found[key], value, rtol=1e-6)


@pytest.fixture(params=FILES, ids=lambda file: file.stem)
def stored(request):
    return pickle.loads(request.param.read_bytes())


def test_no_file_is_lost():
    assert {"0.1.0", "0.1.0-all", "0.2.0", "0.3.0", "0.4.0"} <= {file.stem for file in FILES}
    for file in FILES:
        private = set(re.findall(rb"permimp[\w.]*\._\w+", file.read_bytes()))
        assert private == ({b"permimp._grouping"} if file.stem == "0.1.0-all" else set())


def test_results(stored):
    for result, facts in stored["results"]:
        assert_facts(describe(result), facts)
        assert result.names[0] in repr(result)
        assert result.names[0] in result._repr_html_()


@pytest.mark.parametrize("named", [False, True])
def test_selectors(stored, named):
    rows = pytest.importorskip("pandas").DataFrame(X, columns=COLUMNS) if named else X
    cases = stored.get("selectors")
    if cases is None:
        selector, selected, predicted = stored["selector"]
        cases = [(selector, (X[0, :, None] == selected[0]).any(axis=1), predicted)]
    for selector, support, predicted in cases:
        assert_array_equal(selector.get_support(), support)
        if hasattr(selector, "feature_names_in_") != named:
            continue
        assert_array_equal(selector.transform(rows), X[:, support])
        if predicted is not None:
            assert_allclose(selector.predict(rows), predicted)
        assert clone(selector).fit(rows, y).get_support()[0]


def test_a_selector_keeps_the_parameters_that_it_was_stored_with(stored):
    selectors = [case[0] for case in stored.get("selectors") or [stored["selector"]]]
    plain = [each for each in selectors if isinstance(each, PermutationImportance)]
    assert any(each.threshold == 0.0 for each in plain)
    assert all(each.scoring == "neg_mean_squared_error" for each in plain)
    assert all(each.get_params()["tol"] in (None, 0.5) for each in selectors)


def test_the_stream_and_the_samplers(stored):
    stream, following = stored["stream"]
    assert_allclose(stream.partial_fit(X, y).result_.importances, following)
    for sampler in stored["samplers"]:
        assert permutation_importance(Slopes().fit(X, y), X, y, sampler=sampler).importances.any()


def test_the_rows_of_an_old_result_are_recovered(stored):
    by_row = [result for result, _ in stored["results"] if result.row_importances is not None]
    assert by_row
    assert all(len(result.rows) == len(result.row_importances) for result in by_row)


@pytest.mark.parametrize("file", WITH_ATTRIBUTIONS, ids=lambda file: file.stem)
def test_attributions(file):
    stored = pickle.loads(file.read_bytes())["attributions"]
    assert len(stored) == 3
    for attribution, values, means in stored:
        assert_array_equal(attribution.values, values)
        assert_allclose(attribution.importance().importances_mean, means)
        assert attribution.names[0] in repr(attribution)


@pytest.mark.parametrize("file", WITH_COMPARISONS, ids=lambda file: file.stem)
def test_comparisons(file):
    stored = pickle.loads(file.read_bytes())["comparisons"]
    assert len(stored) == 2
    for comparison, plain in stored:
        assert comparison.to_dict()["summary"] == plain["summary"]
        assert "relied_on_by" in repr(comparison)
