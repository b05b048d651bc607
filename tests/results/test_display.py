"""Tables and charts."""

from itertools import pairwise
from xml.etree import ElementTree

import numpy as np
import pytest
from helpers import make_data
from numpy.testing import assert_allclose
from sklearn.linear_model import LogisticRegression, Ridge

import permimp
from permimp import multipass_importance, null_importance, permutation_importance, plot_comparison

X, y = make_data(p=60)
MODEL = Ridge().fit(X, y)
NAMES = [
    "<b>bold</b> & co",
    r"$\frac{ cost in $",
    "_hidden\nline",
    "長" * 200,
    *map(str, range(56)),
]
RESULT = permutation_importance(MODEL, X, y, feature_names=NAMES, random_state=0)


@pytest.fixture
def plt():
    pyplot = pytest.importorskip("matplotlib.pyplot")
    yield pyplot
    pyplot.close("all")


@pytest.mark.parametrize("scale", [1e-12, 1, 1e12])
def test_the_text_table_fits(scale):
    options = {"feature_names": ["n" * 300, *NAMES[1:]], "scoring": "neg_mean_absolute_error"}
    model = Ridge().fit(X, y * scale)
    lines = repr(permutation_importance(model, X, y * scale, **options)).splitlines()
    assert max(map(len, lines)) <= 100
    assert lines[1].split() == ["feature", "importance", "95%", "interval", "p"]
    assert lines[2].startswith("nnn")
    assert "and 20 more" in lines[42]


def test_names_stay_text_in_html():
    page = ElementTree.fromstring(RESULT._repr_html_())
    assert [row[0].text for row in page.iter("tr")][1:3] == NAMES[:2]
    assert not list(page.iter("b"))
    assert "mathjax_ignore" in page.get("class")


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_to_frame(library):
    kind, table = pytest.importorskip(library).DataFrame, RESULT.to_frame(library)
    assert isinstance(table, kind)
    assert list(table.columns) == ["feature", "importance", "std", "lower", "upper", "p_value"]
    assert list(table["feature"][:2]) == NAMES[:2]
    assert_allclose(table["importance"], np.sort(RESULT.importances_mean)[::-1])


def test_the_result_reads_like_a_bunch():
    assert set(dict(RESULT)) == {"importances", "importances_mean", "importances_std"}
    assert_allclose(RESULT["importances_mean"], RESULT.importances.mean(axis=1))


@pytest.mark.filterwarnings("ignore:Glyph")
def test_bars(plt):
    ax = RESULT.plot(top=10, threshold=0.1)
    ax.figure.draw_without_rendering()  # a name read as mathematics would fail here
    assert [label.get_text() for label in ax.get_yticklabels()][:2] == NAMES[:2]
    assert_allclose(
        [bar.get_width() for bar in ax.patches], np.sort(RESULT.importances_mean)[:-11:-1]
    )
    assert_allclose(ax.collections[0].get_segments()[0][:, 0], RESULT.confidence_interval()[0])
    assert "50 hidden" in ax.get_title("right")
    assert ax.get_xlabel().startswith("Drop in R²")
    assert ax.get_title("left") == f"Baseline {RESULT.baseline:.4g}, 120 rows, 5 repeats"
    written = [float(text.get_text()) for text in ax.texts]
    assert_allclose(written, [bar.get_width() for bar in ax.patches], atol=0.01)
    assert "95% interval" in ax.get_xlabel()
    assert ax.yaxis_inverted()


def test_other_kinds(plt):
    given = plt.subplots()[1]
    assert RESULT.plot("box", top=None, ax=given) is given
    assert len(given.patches) == 60
    bare = permutation_importance(MODEL, X, y, intervals=False)
    assert "standard deviation over repeats" in bare.plot().get_xlabel()
    assert "y shuffled" in null_importance(Ridge(), X, y, n_permutations=5).plot().get_xlabel()
    with pytest.raises(ValueError, match="'bar', 'box'"):
        RESULT.plot("pie")


def test_the_curve_of_a_selector_shows_a_loss_as_a_loss(plt):
    selector = permimp.RecursiveSelector(Ridge(), scoring="neg_mean_absolute_error", cv=2)
    ax = selector.fit(X[:, :2], y).plot()
    assert ax.get_ylabel() == "Held-out mean absolute error"
    assert_allclose(ax.lines[0].get_ydata(), -selector.cv_results_["mean_test_score"])


def test_views_follow_the_order_of_multipass(plt):
    result = multipass_importance(MODEL, X, y, max_passes=3, random_state=0)
    result.order.reverse()
    assert [label.get_text() for label in result.plot().get_yticklabels()] == result.order
    assert [line.split()[0] for line in repr(result).splitlines()[2:5]] == result.order


@pytest.mark.filterwarnings("ignore:Glyph")
def test_comparison(plt):
    few = permutation_importance(MODEL, X, y, feature_names=NAMES, feature_groups=[1, 0])
    ax = plot_comparison({"_all $\\of$": RESULT, True: few}, top=5)
    ax.figure.draw_without_rendering()
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["_all $\\of$", "True"]
    assert len(ax.patches) == 7


def test_the_heading_says_what_was_done():
    def heading(**options):
        selector = permimp.PermutationImportance(Ridge(), cv=3, **options)
        return repr(selector.fit(X[:, :3], y).result_).splitlines()[0]

    assert heading().endswith("120 rows, 3 folds of 5 repeats")
    assert heading(n_repeats="exact").endswith("120 rows, 3 folds, exact")
    assert heading(scoring="neg_mean_absolute_error").startswith(
        "Rise in mean absolute error, baseline 0."
    )
    assert "p is one-sided" in repr(RESULT)
    assert "p is one-sided" in RESULT._repr_html_()


def test_a_metric_cannot_steer_the_terminal():
    scoring = {"mine\x1b[2J\r": lambda model, X, y: model.score(X, y)}
    (result,) = permutation_importance(MODEL, X, y, scoring=scoring, feature_groups=[0]).values()
    assert all(line.isprintable() for line in repr(result).split("\n"))
    assert "mine" in repr(result)


def classified(scoring, rows=slice(None)):
    model = LogisticRegression().fit(X[:, :4], y > 0)
    return permutation_importance(model, X[rows, :4], y[rows] > 0, scoring=scoring, random_state=0)


@pytest.mark.parametrize("scale", ["percent", "top", "ratio"])
def test_scales(plt, scale):
    result = classified("neg_log_loss")
    ax, scaled = result.plot(scale=scale), result.scaled(scale)
    assert_allclose([bar.get_width() for bar in ax.patches], np.sort(scaled)[::-1])
    assert "log loss" in ax.get_xlabel()
    low, high = ax.collections[0].get_segments()[0][:, 0]
    bounds, mean = result.confidence_interval()[0], result.importances_mean[0]
    assert_allclose((high - scaled[0]) / (scaled[0] - low), (bounds[1] - mean) / (mean - bounds[0]))


@pytest.mark.filterwarnings("ignore:Glyph")
def test_values_stay_inside_the_chart_and_take_the_colour_of_text(plt):
    with plt.style.context("dark_background"):
        ax = RESULT.plot(top=None)
        ax.figure.draw_without_rendering()
        assert {text.get_color() for text in ax.texts} == {plt.rcParams["text.color"]}
    assert min(bar.get_width() for bar in ax.patches) < 0
    assert max(text.get_window_extent().x1 for text in ax.texts) <= ax.bbox.x1
    labels = [label.get_window_extent() for label in ax.get_yticklabels()]
    assert min(box.x0 for box in labels) >= 0
    assert not any(a.overlaps(b) for a, b in pairwise(labels))


@pytest.mark.parametrize(("kind", "placed"), [("bar", False), ("line", True), ("heatmap", True)])
def test_each_metric_gets_its_own_axis(plt, kind, placed):
    given = plt.figure().add_axes((0.2, 0.2, 0.6, 0.6)) if placed else None
    ax = plot_comparison(classified(["roc_auc", "neg_log_loss"]), kind, ax=given)
    ax.figure.draw_without_rendering()
    words = [f"{a.get_xlabel()}{a.get_ylabel()}{a.get_title('left')}" for a in ax.figure.axes]
    assert words[0].startswith("Drop in ROC AUC")
    assert words[1].startswith("Rise in log loss")
    assert given in (None, ax)


def test_no_colour_is_used_twice(plt):
    ax = plot_comparison(dict.fromkeys(range(25), classified("accuracy")), top=1)
    assert len({bar.get_facecolor() for bar in ax.patches}) == 25


def test_lines_and_heat_maps(plt):
    results = {
        year: classified("neg_log_loss", slice(k, None, 3)) for k, year in enumerate([9, 2, 4])
    }
    means = np.array([result.importances_mean for result in results.values()])
    ax = plot_comparison(results, kind="line", top=2)
    assert_allclose(ax.lines[0].get_xydata(), np.c_[[2, 4, 9], means[[1, 2, 0], 0]])
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["x0", "x1"]
    assert len(ax.collections) == 2
    ax = plot_comparison(results, kind="heatmap", top=2)
    assert_allclose(ax.images[0].get_array(), means[:, :2])
    assert_allclose([float(text.get_text()) for text in ax.texts], means[:, :2].ravel(), atol=0.06)
    with pytest.raises(ValueError, match="'line', 'heatmap'"):
        plot_comparison(results, kind="pie")


def test_the_dependence_matrix_has_an_empty_diagonal(plt):
    results = permimp.feature_dependence(np.c_[X[:, :2], X[:, 1] + X[:, 2] / 9], estimator=Ridge())
    cells = plot_comparison(results, kind="heatmap").images[0].get_array()
    assert (np.ma.getmaskarray(cells) == np.eye(3)).all()


def test_curves(plt):
    data = np.c_[X[:, :2].astype(object), np.array(["$a", "b"] * 60, dtype=object)]
    result = permimp.partial_dependence_importance(
        lambda X: (3 * X[:, 0] + X[:, 1] / 9 + (X[:, 2] == "b")).astype(float), data
    )
    first, second = result.plot(kind="curves", top=2).figure.axes
    first.figure.draw_without_rendering()
    assert_allclose(first.lines[0].get_ydata(), result.curves["x0"][1])
    assert (second.get_xlabel(), second.lines[0].get_linestyle()) == ("x2", "None")
    assert first.get_ylim() == second.get_ylim()
    with pytest.raises(ValueError, match="partial_dependence_importance"):
        RESULT.plot(kind="curves")


@pytest.mark.filterwarnings("ignore:Glyph")
def test_the_waterfall_leads_from_the_base_value_to_the_output(plt):
    result = permimp.shapley_values(MODEL, X[:3], X, feature_names=NAMES)
    ax = result.plot(row=2, top=4)
    ax.figure.draw_without_rendering()
    top, *_, rest = ax.patches
    assert_allclose(rest.get_x(), result.base_values[2])
    assert_allclose(top.get_x() + top.get_width(), MODEL.predict(X)[2])
    assert ax.get_yticklabels()[-1].get_text() == "56 more"
    with pytest.raises(ValueError, match="row must be a position from 0 to 2"):
        result.plot(row=3)
