"""Kernel machines have no importances of their own, but permutation gives them some."""

from sklearn.datasets import load_diabetes, load_wine
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC, SVR

from permimp import permutation_importance

for data, machine in ((load_wine(), SVC()), (load_diabetes(), SVR(C=30))):
    X_train, X_test, y_train, y_test = train_test_split(
        data.data, data.target, test_size=0.5, random_state=0
    )
    model = make_pipeline(StandardScaler(), machine).fit(X_train, y_train)
    result = permutation_importance(
        model, X_test, y_test, n_repeats=30, feature_names=data.feature_names, random_state=0
    )
    print(f"{machine}, by {result.algorithm}\n{result}\n")
