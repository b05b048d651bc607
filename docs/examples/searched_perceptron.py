"""Study a finished search over a scaler and an MLP, with one-hot columns alone and as a group."""

import numpy as np
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from permimp import PermutationImportance

rng = np.random.default_rng(0)
numbers, region = rng.normal(size=(1500, 3)), rng.integers(18, size=1500)
X = np.c_[numbers, np.eye(18)[region]]
y = numbers @ [1, 0.5, 0] + np.linspace(-2, 2, 18)[region] + rng.logistic(0, 0.3, 1500) > 0
X_train, X_test, y_train, y_test = train_test_split(X, y, random_state=0)

perceptron = MLPClassifier((20,), learning_rate_init=0.02, early_stopping=True, random_state=0)
search = GridSearchCV(
    make_pipeline(StandardScaler(), perceptron),
    {"mlpclassifier__alpha": [0.01, 1]},
    scoring="roc_auc",
    cv=3,
).fit(X_train, y_train)

# Alone, each dummy looks minor, and its shuffle makes rows that are in two regions or in none.
for groups in (None, {"region": range(3, 21)}):
    study = PermutationImportance(search, cv="prefit", feature_groups=groups, random_state=0)
    print(study.fit(X_test, y_test).result_, end="\n\n")
