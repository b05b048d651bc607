"""Standard errors, p-values, scales and segments."""

import numpy as np
import pytest
from coverage_study import Series, Setting, rates
from helpers import donors_of, make_data
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from sklearn import inspection
from sklearn.cluster import KMeans
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import KFold

from permimp import PermutationImportance, drop_column_importance, permutation_importance
from permimp.samplers import Blocks, Shuffle, Within

X, y = make_data(n=80)
MODEL, MSE = Ridge(alpha=20).fit(X, y), "neg_mean_squared_error"


def rises(donors):
    """Each row's rise in squared error when its first column comes from the donors."""
    error = MODEL.predict(X) - y
    return (error + MODEL.coef_[0] * (X[donors, 0] - X[:, 0])) ** 2 - error**2


def stretched(mean, error, terms, level=0.95):
    q = stats.t.ppf((1 + level) / 2, len(terms) - 1)
    z = q * max(0, stats.skew(terms)) / np.sqrt(len(terms))
    return mean - q * error, mean + q * error * (1 + z / 2 + 2 * z**2)


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("scoring", [MSE, "r2"])
def test_the_formula(scoring, weighted, exact):
    n, w = len(y), np.arange(80) * 37 % 80 / 26 if weighted else np.ones(80)
    donors = (np.arange(n) + np.arange(n)[:, None]) % n if exact else donors_of(Shuffle(), X)
    u, v = w * rises(donors), w * ((y - np.average(y, weights=w)) ** 2 if scoring == "r2" else 1)
    h = (u - u.mean() / v.mean() * v) / v.mean()
    both = h.mean(axis=0) + np.bincount(donors.ravel(), h.ravel()) / len(donors)
    noise = 0 if exact else h.var() / h.size
    error = np.sqrt(max(both.var(ddof=1) / n - noise, noise))
    options = {"scoring": scoring, "n_repeats": "exact" if exact else 4, "random_state": 0}
    result = permutation_importance(MODEL, X, y, sample_weight=w if weighted else None, **options)
    assert result.standard_error[0] == pytest.approx(error)
    mean = u.mean() / v.mean()
    assert_allclose(result.confidence_interval(0.9)[0], stretched(mean, error, both, 0.9))
    assert result.p_values()[0] == pytest.approx(stats.t.sf(mean / error, n - 1))


def test_labels_are_the_units():
    sampler = Within(np.arange(80) // 8)
    means = rises(donors_of(sampler, X)).mean(axis=0).reshape(10, 8).mean(axis=1)
    result = permutation_importance(
        MODEL, X, y, scoring=MSE, sampler=sampler, n_repeats=4, random_state=0
    )
    assert_allclose(
        result.confidence_interval()[0], stretched(means.mean(), stats.sem(means), means)
    )


def test_blocks_count_as_rows_and_as_donors():
    donors = donors_of(Blocks(8), X)
    both = rises(donors).mean(axis=0) + np.bincount(donors.ravel(), rises(donors).ravel()) / 4
    means, options = both.reshape(10, 8).mean(axis=1), {"n_repeats": 4, "random_state": 0}
    result = permutation_importance(MODEL, X, y, scoring=MSE, sampler=Blocks(8), **options)
    expected = stretched(means.mean() / 2, stats.sem(means), means)
    assert_allclose(result.confidence_interval()[0], expected)


@pytest.mark.parametrize(
    ("setting", "n_trials"),
    [
        (Setting("r2", data="skewed", weighted=True), 150),
        (Setting("roc_auc"), 60),
        (Series(0.8), 150),
    ],
)
def test_a_small_simulation(setting, n_trials):
    coverage, false_positives, *_ = rates(setting, n_trials)
    slack = 2.5 * np.sqrt(0.05 * 0.95 / n_trials)
    assert abs(coverage - 0.95) < slack
    assert false_positives < 0.05 + slack


def test_repeated_splits_are_no_new_evidence():
    splits = list(KFold(4).split(X))
    once, thrice = (
        PermutationImportance(Ridge(), cv=cv, n_repeats="exact").fit(X, y).result_
        for cv in (splits, splits * 3)
    )
    pooled = np.mean([fold.standard_error**2 for fold in once.folds], axis=0) / 4
    assert_allclose(once.standard_error**2, pooled * 1.35)
    assert_allclose(thrice.confidence_interval(), once.confidence_interval())
    assert not once.notes


def test_intervals_never_change_the_importances():
    model, options = (
        LogisticRegression().fit(X, y > 0),
        {"scoring": ["jaccard", "accuracy", "f1", "roc_auc"], "random_state": 0},
    )
    results = [
        permutation_importance(model, X, y > 0, intervals=i, **options)
        for i in (False, "auto", True)
    ]
    known = [[r.standard_error is not None for r in result.values()] for result in results]
    assert known == [[False] * 4, [False, True, True, True], [True] * 4]
    for name, result in results[0].items():
        assert_array_equal(result.importances, results[2][name].importances)
    for result, cure in (
        (results[0]["accuracy"], "intervals=False"),
        (results[1]["jaccard"], "intervals=True"),
    ):
        for ask in (result.confidence_interval, result.p_values):
            with pytest.raises(ValueError, match=cure):
                ask()


def test_a_score_that_sums_over_rows_gets_an_error_on_its_own_scale():
    model, options = KMeans(3, random_state=0).fit(X), {"intervals": True, "random_state": 0}
    total = permutation_importance(model, X, **options)
    mean = permutation_importance(model, X, scoring=lambda m, X, y: m.score(X) / len(X), **options)
    assert_allclose(total.standard_error, len(X) * mean.standard_error)


def test_too_little_evidence_is_an_error_not_a_number():
    with pytest.raises(ValueError, match="more rows"):
        permutation_importance(MODEL, X[:3], y[:3], random_state=0).confidence_interval()
    with pytest.raises(ValueError, match="all in one"):
        permutation_importance(MODEL, X, y, sampler=Within(np.ones(80)), intervals=True)
    model = LogisticRegression().fit(X, y > 0)
    for scoring in ("roc_auc", "jaccard"):
        with pytest.raises(ValueError, match="rarest class is in 1"):
            permutation_importance(model, X, y == y.max(), scoring=scoring, intervals=True)


def test_an_unused_column():
    heavy = X.copy()
    heavy[0, 0] = 99
    result = permutation_importance(
        lambda X: X[:, 0], heavy, heavy[:, 0] + y, scoring=MSE, random_state=0
    )
    assert result.confidence_interval()[1].tolist() == [0, 0]
    assert result.p_values()[1] == 1


def test_corrections():
    result = permutation_importance(MODEL, X, y, random_state=0)
    p = result.p_values()
    assert_allclose(result.p_values("bh"), stats.false_discovery_control(p))
    holm = [min(1, max(q * (p >= q).sum() for q in p[p <= own])) for own in p]
    assert_allclose(result.p_values("holm"), holm)
    with pytest.raises(ValueError, match="'bh', 'holm'"):
        result.p_values("bonferroni")


def test_mirror():
    X, y = make_data(n=300, p=400)
    result = PermutationImportance(Ridge(alpha=100), cv=2, random_state=0).fit(X, y).result_
    means, p = result.importances_mean, result.p_values(method="mirror")
    null = np.r_[means[means <= 0], -means[means < 0]]
    assert_allclose(p, (null >= means[:, None]).mean(axis=1))
    assert p[0] == 0
    with pytest.warns(UserWarning, match="fewer than 100"):
        PermutationImportance(Ridge(), random_state=0).fit(X[:, :30], y).result_.p_values(
            method="mirror"
        )


def test_scales():
    results = permutation_importance(MODEL, X, y, scoring=["r2", MSE], random_state=0)
    result, means = results[MSE], results[MSE].importances_mean
    assert_allclose(result.scaled("percent"), 100 * means.clip(0) / means.clip(0).sum())
    assert_allclose(result.scaled("top"), means / means.max())
    assert_allclose(result.scaled("ratio"), 1 + means / np.mean((MODEL.predict(X) - y) ** 2))
    assert_allclose(results["r2"].scaled("ratio"), result.scaled("ratio"))
    with pytest.raises(ValueError, match="best value is known"):
        permutation_importance(MODEL, X, y, scoring=lambda m, X, y: m.score(X, y)).scaled("ratio")
    with pytest.raises(ValueError, match="baseline loss of 0"):
        permutation_importance(lambda X: X[:, 0], X, X[:, 0], scoring="r2").scaled("ratio")


@pytest.mark.parametrize("n_repeats", [4, "exact"])
def test_rows_and_segments(n_repeats):
    weights, labels = np.linspace(0, 2, 80), np.where(X[:, 1] > 0, "high", "low")
    options = {"scoring": MSE, "n_repeats": n_repeats, "random_state": 0, "per_row": True}
    result = permutation_importance(MODEL, X, y, sample_weight=weights, **options)
    donors = np.arange(80)[:, None] if n_repeats == "exact" else donors_of(Shuffle(), X)
    assert_allclose(result.row_importances[:, 0], rises(donors).mean(axis=0))
    assert_allclose(np.average(result.row_importances, 0, weights), result.importances_mean)
    assert list(result.by(labels)) == ["high", "low"]
    high, chosen = result.by(labels)["high"], labels == "high"
    assert_allclose(high.importances_mean, np.average(result.row_importances, 0, weights * chosen))
    assert high.baseline == pytest.approx(
        -np.average((MODEL.predict(X) - y) ** 2, 0, weights * chosen)
    )


def test_segments_follow_max_samples():
    sign = X[:, 1] > 0
    result = permutation_importance(
        lambda X: X[:, 0] * (X[:, 1] > 0), X, y, scoring=MSE, max_samples=40, per_row=True
    )
    assert [bool(result.by(sign)[side].importances_mean[0]) for side in (False, True)] == [
        False,
        True,
    ]
    with pytest.raises(ValueError, match="80 rows but labels has 40"):
        result.by(sign[:40])
    with pytest.raises(ValueError, match="per_row=True"):
        permutation_importance(MODEL, X, y).by(sign)


def test_a_result_answers_as_that_of_scikit_learn_does():
    ours, theirs = (
        measure(MODEL, X, y, random_state=0)
        for measure in (permutation_importance, inspection.permutation_importance)
    )
    assert len(ours) == len(theirs)
    assert ("importances" in ours, "names" in ours, ours.get("names", 7)) == (True, False, 7)
    for (key, value), again in zip(ours.items(), ours.values(), strict=True):
        assert_allclose([value, again, ours.get(key)], [theirs[key]] * 3, atol=1e-12)


def test_rows_name_what_was_measured():
    options = {"scoring": MSE, "n_repeats": "exact", "per_row": True}
    some = permutation_importance(MODEL, X, y, max_samples=30, random_state=0, **options)
    again = permutation_importance(MODEL, X[some.rows], y[some.rows], **options)
    assert_allclose(some.row_importances, again.row_importances)
    assert_array_equal(again.rows, np.arange(30))
    cv = KFold(4, shuffle=True, random_state=0)
    held_out = np.concatenate([test for _, test in cv.split(X)])
    assert_array_equal(PermutationImportance(Ridge(), cv=cv).fit(X, y).result_.rows, held_out)
    assert_array_equal(drop_column_importance(Ridge(), X, y, cv=cv).rows, held_out)


def test_a_refit_has_wider_intervals():
    result = drop_column_importance(Ridge(), X, y, cv=4)
    pooled = np.mean([fold.standard_error**2 for fold in result.folds], axis=0) / 4
    assert_allclose(result.standard_error**2, pooled * (1 + 4 / 3))


def test_a_numpy_boolean_asks_for_intervals():
    ours, expected = (
        permutation_importance(
            MODEL, X, y, scoring="neg_median_absolute_error", intervals=wanted, random_state=0
        )
        for wanted in (np.True_, True)
    )
    assert_array_equal(ours.confidence_interval(), expected.confidence_interval())
