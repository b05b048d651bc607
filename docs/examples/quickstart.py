"""Rank the inputs of a forest on real data, then let a Pipeline select by that rank."""

from sklearn.datasets import load_breast_cancer
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from permimp import PermutationImportance, permutation_importance

data = load_breast_cancer()
X_train, X_test, y_train, y_test = train_test_split(
    data.data, data.target, test_size=0.4, random_state=0
)
forest = RandomForestClassifier(200, random_state=0).fit(X_train, y_train)

# Each measurement has three columns: its mean, its error and its worst value. They move together.
groups = {data.feature_names[k].removeprefix("mean "): [k, k + 10, k + 20] for k in range(10)}
result = permutation_importance(
    forest,
    X_test,
    y_test,
    scoring="neg_brier_score",
    feature_groups=groups,
    n_repeats=10,
    random_state=0,
)
print(result)
print(f"Algorithm: {result.algorithm}\n")

selector = PermutationImportance(
    RandomForestClassifier(100, random_state=0),
    scoring="neg_brier_score",
    feature_groups=groups,
    max_features=3,
    random_state=0,
)
pipeline = make_pipeline(selector, StandardScaler(), LogisticRegression()).fit(X_train, y_train)
print("Selected:", ", ".join(selector.get_feature_names_out(data.feature_names)))
print(f"Test accuracy with those: {pipeline.score(X_test, y_test):.3f}")
