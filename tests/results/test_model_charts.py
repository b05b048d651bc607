"""The charts of curves, surfaces, interactions and surrogates."""

import pickle
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import permimp

plt = pytest.importorskip("matplotlib.pyplot")
pd = pytest.importorskip("pandas")

rng = np.random.RandomState(0)
N = 200
LOANS = pd.DataFrame(
    {
        "income": np.r_[rng.lognormal(11, 0.5, N - 12), 9e6, 8e6, [np.nan] * 10],
        "state": [f"s{k:02}" for k in np.r_[0:50, np.resize(np.r_[30:42], N - 50)]],
        "size": pd.Categorical(np.resize(["L", "S", None, "M"], N), ["S", "M", "L"], ordered=True),
        "when": pd.date_range("2024-03-01", periods=N, freq="7min", tz="Asia/Tokyo"),
        "claims": np.resize([0] * 8 + [0.1, 3], N),
    }
)


def risk(loans):
    return np.log(loans["income"].fillna(100)) + loans["claims"] * (loans["size"] == "L")


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def texts(labels):
    return [label.get_text() for label in labels]


@pytest.mark.parametrize("size", [None, 20])
def test_curves_of_a_loan_table(size):
    result = permimp.partial_dependence_importance(risk, LOANS, grid_resolution=size)
    figure = pickle.loads(pickle.dumps(result)).plot(kind="curves").figure
    figure.draw_without_rendering()
    panels = {ax.get_xlabel(): ax for ax in figure.axes}

    income = panels["income"]
    assert income.get_title("right") == "central 95% of the rows"
    assert income.get_xlim()[1] < 3e5
    *numbers, last = texts(income.get_xticklabels())
    assert ("100k" in numbers, last) == (True, "missing")
    boxes = [label.get_window_extent() for label in income.get_xticklabels()]
    assert not any(a.overlaps(b) for a, b in pairwise(boxes))
    deciles, missing = income.collections
    marks = [segment[0, 0] for segment in deciles.get_segments()]
    assert_allclose(marks, LOANS["income"].quantile(np.arange(1, 10) / 10), rtol=0.02)
    assert_allclose(missing.get_offsets()[0, 1], risk(LOANS.assign(income=np.nan)).mean())

    assert texts(panels["state"].get_xticklabels()) == [f"s{k}" for k in range(30, 42)]
    assert panels["state"].get_title("right") == "12 commonest levels; 38 hidden"
    assert texts(panels["size"].get_xticklabels()) == ["S", "M", "L", "missing"]
    assert panels["when"].get_title("right") == "Asia/Tokyo"
    assert texts(panels["when"].get_xticklabels())[0] == "2024-03-01 00:00"


def test_curves_of_odd_columns():
    table = pd.DataFrame(
        {
            "constant": 5.0,
            "infinite": np.resize([-np.inf, 1, 2, np.inf], 24),
            "only infinite": np.inf,
            "one date": pd.Timestamp("2020-01-01"),
            "wait": pd.to_timedelta(np.arange(24), "h"),
        }
    )
    result = permimp.partial_dependence_importance(lambda X: X["wait"].dt.seconds, table)
    figure = result.plot(kind="curves").figure
    figure.draw_without_rendering()
    ticks = {ax.get_xlabel(): texts(ax.get_xticklabels()) for ax in figure.axes}
    assert (ticks["constant"], ticks["infinite"], ticks["one date"]) == (
        ["5"],
        ["1", "2"],
        ["2020"],
    )


def test_what_version_0_2_stored_still_draws():
    stored = pickle.loads((Path(__file__).parents[1] / "stored/0.2.0.pickle").read_bytes())
    (result,) = [result for result, _ in stored["results"] if result.curves]
    ax = result.plot(kind="curves", top=1)
    assert_allclose(ax.lines[0].get_ydata(), result.curves[ax.get_xlabel()][1])
    assert result.surfaces is None
    for attribution, *_ in stored["attributions"]:
        assert "row 0" in attribution.plot().get_xlabel()


def test_surfaces():
    groups = [["claims", "size"], ["income", "when"]]
    result = permimp.partial_dependence_importance(
        lambda X: np.c_[risk(X), -risk(X)], LOANS[-40:], feature_groups=groups, grid_resolution=4
    )
    panels = [ax for ax in result.plot(kind="surface").figure.axes if ax.images]
    names = [(ax.get_xlabel(), ax.get_ylabel()) for ax in panels]
    assert names == [("income", "when")] * 2 + [("claims", "size")] * 2
    assert_allclose(panels[3].images[0].get_array(), result.surfaces["claims, size"][2][..., 1].T)
    assert texts(panels[3].get_yticklabels()) == ["S", "M", "L"]
    with pytest.raises(ValueError, match="feature_groups of one column"):
        result.plot(kind="curves")
    with pytest.raises(ValueError, match="interaction_importance"):
        result.plot(kind="heatmap")


def test_the_matrix_of_interactions():
    names = ["$a × b", "c", "d", "e"]
    pairs = [(0, 1), (2, 0), (1, 3)]
    result = permimp.interaction_importance(
        lambda X: X[:, 0] * (X[:, 1] + 9 * X[:, 2]),
        rng.randn(N, 4),
        pairs=pairs,
        feature_names=names,
    )
    ax = result.plot(kind="heatmap", top=3)
    ax.figure.draw_without_rendering()
    assert texts(ax.get_yticklabels()) == ["d", "$a × b", "c"]
    weak, strong, _ = result.importances_mean
    expected = [[np.nan, strong, np.nan], [strong, np.nan, weak], [np.nan, weak, np.nan]]
    assert_allclose(ax.images[0].get_array().filled(np.nan), expected)
    assert "1 hidden" in ax.get_title("right")
    with pytest.raises(ValueError, match="neither scale nor threshold"):
        result.plot(kind="heatmap", scale="top")


def test_a_surrogate_shows_bins_and_the_fidelity_of_its_output():
    def model(loans):
        return np.c_[loans["claims"] > 0, np.sin(loans["income"].fillna(0))]

    result = permimp.local_surrogate(model, LOANS.iloc[[8, -2]], LOANS, n_samples=300)
    assert result.fidelity_by_output.shape == (2, 2)
    assert (result.fidelity_by_output[:, 0] > 0.99).all()
    assert (result.fidelity_by_output[:, 1] < 0.2).all()
    assert "by output: 1.00, 0." in repr(result)
    ax = result.plot(output=0)
    assert "(fidelity 1.00)" in ax.get_xlabel()
    assert {"claims > 0", "size = L", "when ≤ 2024-03-01 05:43"} < {*texts(ax.get_yticklabels())}
    assert "income = missing" in texts(result.plot(row=1).get_yticklabels())
