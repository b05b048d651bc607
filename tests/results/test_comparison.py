"""Comparisons, and results as plain data and as pages."""

import json
import pickle
import sys
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV

import permimp
from permimp import ImportanceResult, compare, permutation_importance, plot_comparison

rng = np.random.RandomState(0)
X = rng.randn(300, 3)
y = X @ [2, 1, 0] + rng.randn(300)
MODEL = Ridge().fit(X[:100], y[:100])
HOSTILE = ["<script>alert(1)</script>", '"><img src=x> $\\of$ {0}', "a & b"]


def measured(rows=np.s_[100:200], **options):
    return permutation_importance(MODEL, X[rows], y[rows], **{"random_state": 0} | options)


def made(scoring="r2", **means):
    values = np.array([[*means.values()]], dtype=float).T
    groups = {name: [k] for k, name in enumerate(means)}
    return ImportanceResult([*means], groups, values, baseline=1, scoring=scoring, algorithm="")


def summary_of(results):
    return [tuple(row.values()) for row in compare(results).to_dict()["summary"]]


EARLY = measured()
LATE = measured(np.s_[200:])


@pytest.fixture
def plt():
    pyplot = pytest.importorskip("matplotlib.pyplot")
    yield pyplot
    pyplot.close("all")


@pytest.fixture
def no_matplotlib(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)


def test_a_group_that_a_result_lacks_is_missing():
    results = [made(a=3, b=2, c=0), made(c=4, a=0, d=0)]
    assert summary_of(results) == [
        ("c", 0, 4, 1, 3, 0.5),
        ("a", 0, 3, 1, 2, 0.5),
        ("b", 2, 2, 2, 2, 1),
        ("d", 0, 0, 2, 2, 0),
    ]
    difference = compare(results).difference(0, 1)
    assert (difference.names, difference.importances_mean.tolist()) == (["a", "c"], [3, -4])
    assert difference.to_dict()["features"][0]["feature"] == "c"
    with pytest.raises(ValueError, match="no group of the same name"):
        compare([made(a=1), made(b=1)]).difference(0, 1)


def test_different_units_get_ranks_and_shares_only():
    comparison = compare({"r2": made(a=1, b=2), "mae": made("mae", a=50, b=90)})
    assert summary_of(comparison) == [("b", None, None, 1, 1, 1), ("a", None, None, 2, 2, 1)]
    assert "lowest" not in repr(comparison)
    with pytest.raises(ValueError, match="one unit"):
        comparison.difference("r2", "mae")


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.lists(st.dictionaries(st.sampled_from("abc"), st.floats(-9, 9), min_size=1), min_size=1))
def test_the_range_holds_every_result(tables):
    for name, lowest, highest, best, worst, _ in summary_of([made(**means) for means in tables]):
        having = [means for means in tables if name in means]
        values = [means[name] for means in having]
        ranks = [1 + sum(other > means[name] for other in means.values()) for means in having]
        assert (lowest, highest, best, worst) == (min(values), max(values), min(ranks), max(ranks))


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_frames(library):
    pytest.importorskip(library)
    comparison = compare({2024: EARLY, 2025: made(x0=1)})
    table = comparison.to_frame(library)
    assert list(table.columns) == ["result", *EARLY.to_frame(library).columns]
    assert list(table["result"]) == [2024] * 3 + [2025]
    assert_allclose(table["importance"], [*EARLY.importances_mean, 1])
    headings = ["feature", "lowest", "highest", "best_rank", "worst_rank", "relied_on_by"]
    assert list(comparison.summary(library).columns) == headings


def test_it_is_a_read_only_mapping_that_pickles():
    comparison = compare({"early": EARLY, "late": LATE})
    stored = pickle.dumps(comparison)
    assert b"permimp._" not in stored
    assert repr(pickle.loads(stored)) == repr(comparison)
    assert dict(comparison) == {"early": EARLY, "late": LATE}
    with pytest.raises(TypeError):
        comparison["more"] = EARLY
    with pytest.raises(KeyError, match="'early', 'late'"):
        comparison.difference("early", "later")


@pytest.mark.parametrize(
    ("results", "error"), [([], ValueError), (EARLY, TypeError), ({"a": 1}, TypeError)]
)
def test_bad_results(results, error):
    with pytest.raises(error, match=r"empty|ImportanceResult"):
        compare(results)


def test_errors_add_for_periods_segments_and_folds():
    labels = np.arange(200) % 2
    segments = permimp.segment_importance(MODEL, X[100:], y[100:], labels, scoring=["r2"])
    folds = permimp.PermutationImportance(Ridge(), cv=2).fit(X, y).result_.folds
    assert list(compare(segments)) == [(0, "r2"), (1, "r2")]
    for results in [EARLY, LATE], segments, folds:
        comparison = compare(results)
        first, second = comparison.values()
        difference = comparison.difference(*comparison)
        assert_allclose(
            difference.importances_mean, first.importances_mean - second.importances_mean
        )
        assert_allclose(
            difference.standard_error, np.hypot(first.standard_error, second.standard_error)
        )
        assert "the difference is above 0" in repr(difference)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, "search_importance"),
        ({"max_samples": 60}, "share rows"),
        ({"intervals": False}, "1 has"),
    ],
)
def test_other_differences_have_no_errors(options, words):
    difference = compare([EARLY, measured(random_state=1, **options)]).difference(0, 1)
    with pytest.raises(ValueError, match=words):
        difference.confidence_interval()


def test_to_dict():
    data = json.loads(json.dumps(EARLY.to_dict(), allow_nan=False))
    assert (data["quantity"], data["baseline"]) == ("Drop in R²", EARLY.baseline)
    second = data["features"][1]
    assert (second["feature"], second["columns"], second["n_rows"]) == ("x1", [1], 100)
    assert second["importances"] == EARLY.importances[1].tolist()
    assert [second["lower"], second["upper"]] == EARLY.confidence_interval()[1].tolist()


def cut_short():
    """As from max_time on a Dask DataFrame: no positions, and an interval without bounds."""
    result = measured(n_repeats=1)
    errors = replace(result._errors, standard_error=result.standard_error * [1, np.inf, 1])
    changes = {"standard_error": errors.standard_error, "_errors": errors}
    return replace(result, rows=None, n_rows=np.array([4000, 32, 256]), **changes)


def test_a_result_that_was_cut_short(no_matplotlib):
    result = cut_short()
    assert repr(result).splitlines()[0].endswith("32 to 4,000 rows")
    second = json.loads(json.dumps(result.to_dict(), allow_nan=False))["features"][1]
    assert (second["n_rows"], second["standard_error"], second["upper"]) == (32, None, None)
    assert "left:0.0%;width:100.0%;top:50%" in result.to_html()


@pytest.mark.filterwarnings("error")
def test_an_interval_without_bounds_is_marked(plt):
    for ax in cut_short().plot(), plot_comparison([cut_short()]):
        assert [text.get_text().endswith("± ∞") for text in ax.texts] == [False, True, False]
        assert ax.texts[1].xy[0] == ax.patches[1].get_width()


def test_a_page_keeps_names_as_text_and_needs_no_other_file(plt, tmp_path):
    search = GridSearchCV(Ridge(), {"alpha": [1, 2]}, cv=2).fit(X, y)
    study = permimp.search_importance(search, X, y, feature_names=HOSTILE)
    assert study.to_html(tmp_path / "study.html") is None
    page = ElementTree.fromstring((tmp_path / "study.html").read_text(encoding="utf-8"))
    assert [row[0].text for row in page.iter("tr")][1:] == HOSTILE
    assert f"{next(iter(study))} (the best)" in [title.text for title in page.iter("dt")]
    (source,) = [node.get("src") for node in page.iter() if {"src", "href"} & {*node.attrib}]
    assert source.startswith("data:image/png;base64,iVBOR")
    assert plt.get_fignums() == []


def test_a_page_without_matplotlib_has_all_but_the_chart(no_matplotlib):
    result = replace(made(HOSTILE[1], **{f"x{k}": k for k in range(200)}), notes=HOSTILE[:1])
    for shown in result, compare({HOSTILE[0]: result, "other": made(x0=1)}):
        page = ElementTree.fromstring(shown.to_html())
        assert len(list(page.iter("tr"))) == 201
        assert f"Note: {HOSTILE[0]}" in "".join(page.itertext())
        assert not {"img", "script"} & {node.tag for node in page.iter()}


def test_the_chart_of_ranges(plt):
    results = [made(a=3, b=2), made(a=1, c=5)]
    ax = plot_comparison(results, kind="range")
    assert [label.get_text() for label in ax.get_yticklabels()] == ["c", "a", "b"]
    assert [(bar.get_x(), bar.get_width()) for bar in ax.patches] == [(5, 0), (1, 2), (2, 0)]
    assert len(ax.collections) == 1
    ax = plot_comparison([*results, made("mae", b=9)], kind="range", ax=ax.figure.add_subplot())
    assert [text.get_text() for text in ax.texts] == ["1 to 1", "1 to 2", "1 to 2"]

    study = permimp.search_importance(
        GridSearchCV(Ridge(), {"alpha": [1, 2]}, cv=2).fit(X, y), X, y
    )
    marks = study.plot("range").collections[1].get_offsets()[:, 0]
    assert_allclose(marks, next(iter(study.values())).importances_mean)


@pytest.mark.parametrize(
    "file", sorted(Path(__file__).parents[1].glob("stored/*.pickle")), ids=lambda file: file.stem
)
def test_stored_results(file, no_matplotlib):
    results = [result for result, _ in pickle.loads(file.read_bytes())["results"]]
    comparison = compare(results)
    assert len(json.loads(json.dumps(comparison.to_dict(), allow_nan=False))["results"]) > 0
    page = comparison.to_html()
    for number, result in enumerate(results):
        assert result.names[0] in result.to_html()
        assert result.names[0] in page
        difference = comparison.difference(number, number)
        assert (difference.importances.any(), difference.standard_error) == (False, None)
