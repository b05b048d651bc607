"""A forest's impurity importance rewards a noise column with many levels. Permutation does not."""

import numpy as np
from sklearn.datasets import load_diabetes
from sklearn.ensemble import RandomForestRegressor
from sklearn.model_selection import train_test_split

from permimp import permutation_importance

data = load_diabetes()
X = np.c_[data.data, np.random.default_rng(0).normal(size=len(data.data))]
names = [*data.feature_names, "noise"]
X_train, X_test, y_train, y_test = train_test_split(X, data.target, test_size=0.5, random_state=0)
forest = RandomForestRegressor(200, random_state=0).fit(X_train, y_train)

train, test = (
    permutation_importance(forest, X, y, n_repeats="exact", feature_names=names)
    for X, y in ((X_train, y_train), (X_test, y_test))
)
print(f"{'':8}{'impurity':>10}{'training':>10}{'held out':>10}")
for k in np.argsort(-forest.feature_importances_):
    values = forest.feature_importances_[k], train.importances_mean[k], test.importances_mean[k]
    print(f"{names[k]:8}" + "".join(f"{value:10.3f}" for value in values))
