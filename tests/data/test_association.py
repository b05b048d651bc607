"""Associations of columns, and the clusters that they give."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import sparse, stats

from permimp import correlated_groups
from permimp._data import as_table, grouping, resolve_groups
from permimp._data.association import Associations

N = 90


def associations(table):
    columns = np.arange(table.n_columns)
    return Associations(table).of(columns, columns)


def clusters_of(X, feature_groups=None, **options):
    table = as_table(X)
    groups = resolve_groups(feature_groups, table, table.names)
    return grouping.find_clusters(table, groups, **options)


def blocks(n_rows, n_blocks, size, correlation):
    rng = np.random.RandomState(0)
    shared = np.repeat(rng.randn(n_rows, n_blocks), size, axis=1)
    return correlation**0.5 * shared + (1 - correlation) ** 0.5 * rng.randn(*shared.shape)


@given(st.integers(0, 1000), st.integers(2, 6), st.integers(2, 6))
def test_the_definitions(seed, r, k):
    rng = np.random.RandomState(seed)
    a = np.arange(N) % r
    b = np.where(rng.rand(N) < 0.7, a, rng.permutation(N)) % k
    u, v = a + rng.randn(N), a + rng.randn(N)
    columns = a.astype(str), b.astype(str), u, v
    found = associations(as_table(np.array([c.tolist() for c in columns], dtype=object).T))
    assert_allclose(found, found.T)

    counts = stats.contingency.crosstab(a, b).count
    phi2, k = stats.chi2_contingency(counts, correction=False)[0] / N, counts.shape[1]
    levels = min(m - (m - 1) ** 2 / (N - 1) for m in (r, k))
    cramer = max(0, phi2 - (r - 1) * (k - 1) / (N - 1)) / (levels - 1)
    ranks = stats.rankdata(u)
    within = sum(np.square(ranks[a == m] - ranks[a == m].mean()).sum() for m in range(r))
    ratio = max(0, 1 - within / (N - r) / ranks.var(ddof=1))
    expected = [cramer, ratio, stats.spearmanr(u, v)[0] ** 2]
    assert_allclose(found[[0, 0, 2], [1, 2, 3]] ** 2, expected, atol=1e-12)


def test_a_label_joins_its_code_and_an_identifier_joins_nothing(frame):
    rng = np.random.RandomState(0)
    code = rng.randint(4, size=N)
    columns = {
        "code": code,
        "id": [f"row {i}" for i in range(N)],
        "label": np.array(["north", "east", "south", "west"])[code],
        "letter": np.array(list("nesw"))[code],
        "nearly id": [f"row {max(i, 1)}" for i in range(N)],
        "other": rng.choice(["a", "b"], N),
        "one": ["same"] * N,
        "size": np.append([0.0, 0.0], rng.randn(N - 2)),
    }
    alone = [[name] for name in columns]
    assert correlated_groups(frame(columns)) == alone
    found = correlated_groups(frame(columns), 0.9, categories=True)
    assert found == [["code", "label", "letter"], ["id"], *alone[4:]]


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_matrix, sparse.coo_array])
def test_numbers_are_grouped_as_without_categories(convert):
    rng = np.random.RandomState(0)
    X = np.repeat(rng.randn(N, 3), 2, axis=1) + 0.2 * rng.randn(N, 6)
    X[:, :4] *= np.abs(X[:, :4]) > 0.5
    found = correlated_groups(convert(X), categories=True)
    assert found == correlated_groups(X) == [[0, 1], [2, 3], [4, 5]]
    assert_allclose(associations(as_table(convert(X))), np.abs(stats.spearmanr(X)[0]), atol=1e-12)


@given(st.integers(0, 1000), st.sampled_from([0, 0.3, 1]))
def test_sparse_columns_have_the_associations_of_dense_ones(seed, filled):
    rng = np.random.RandomState(seed)
    X = rng.choice([-2, -1, 1, 3, np.inf, np.nan], (12, 6)) * 1.0
    X[rng.rand(*X.shape) >= filled] = 0
    X[:, 0] = 7
    found = associations(as_table(sparse.csr_array(X)))
    assert_allclose(found, associations(as_table(X)), atol=1e-12)


def test_chance_depends_on_the_size_of_the_table():
    noise = blocks(15, 300, 1, 0)
    assert len(correlated_groups(noise, 0.5)) < 150
    assert len(clusters_of(noise)) > 280
    found = clusters_of(blocks(100, 30, 10, 0.7))
    assert found == [[f"x{j}" for j in range(k, k + 10)] for k in range(0, 300, 10)]


def test_with_few_labels_chance_reaches_further():
    X = np.repeat(blocks(8, 20, 1, 0), 50, axis=0)
    assert len(clusters_of(X)) < 15
    assert len(clusters_of(X, n_labels=8)) > 17


def test_a_loose_cluster_must_stand_apart():
    X = blocks(500, 3, 4, 0.55)
    assert len(clusters_of(X, least=0.3)) == 3
    shared = np.random.RandomState(1).randn(500, 1)  # it adds more between blocks than within
    assert len(correlated_groups(0.9 * shared + blocks(500, 3, 4, 0.3), 0.5)) == 3
    assert len(clusters_of(0.9 * shared + blocks(500, 3, 4, 0.3))) == 12


def test_many_rows_do_not_make_a_weak_association_count():
    X = blocks(3000, 2, 3, 0.3)
    assert len(clusters_of(X)) == 6
    assert len(clusters_of(X, least=0.2)) == 2


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_groups_are_as_close_as_their_closest_columns(convert, monkeypatch):
    X = convert(blocks(N, 4, 2, 0.9))
    groups = {"a": [0, 2], "b": [4], "c": [6, 3], "d": [5], "e": [7]}
    assert clusters_of(X, groups, least=0.7) in (
        [["a", "c"], ["b", "d"], ["e"]],
        [["a"], ["b", "d"], ["c", "e"]],
    )
    monkeypatch.setattr(grouping, "_PAIRS_AT_ONCE", 16)
    monkeypatch.setattr(grouping, "_MOST_COLUMNS", 4)
    assert clusters_of(X, groups) == [["a", "c"], ["b", "d"], ["e"]]


def test_documents_are_one_cluster():
    assert len(clusters_of(["one text", "another"] * 1500)) == 1
