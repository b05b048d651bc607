"""Fast, grouped permutation feature importance, with intervals, for scikit-learn."""

from permimp import samplers
from permimp._data.grouping import correlated_groups, prefix_groups
from permimp._estimators.all_relevant import AllRelevantSelector
from permimp._estimators.incremental import IncrementalImportance
from permimp._estimators.permutation import PermutationImportance
from permimp._estimators.recursive import RecursiveSelector
from permimp._methods.clusters import cluster_importance
from permimp._methods.covered import covered_importance
from permimp._methods.dependence import feature_dependence
from permimp._methods.drop_column import drop_column_importance
from permimp._methods.group_only import group_only_importance
from permimp._methods.interactions import interaction_importance
from permimp._methods.mlxtend import feature_importance_permutation
from permimp._methods.multipass import multipass_importance
from permimp._methods.oob import oob_importance
from permimp._methods.own_importances import corrected_impurity_importance, null_importance
from permimp._methods.partial_dependence import partial_dependence_importance
from permimp._methods.permutation import permutation_importance
from permimp._methods.search import search_importance
from permimp._methods.segments import segment_importance
from permimp._methods.shapley_importance import shapley_importance
from permimp._methods.shapley_values import shapley_values
from permimp._methods.surrogate import local_surrogate
from permimp._results.attribution import Attribution
from permimp._results.comparison import Comparison, compare, plot_comparison
from permimp._results.importance import ImportanceResult

__version__ = "0.4.0"

__all__ = [
    "AllRelevantSelector",
    "Attribution",
    "Comparison",
    "ImportanceResult",
    "IncrementalImportance",
    "PermutationImportance",
    "RecursiveSelector",
    "cluster_importance",
    "compare",
    "corrected_impurity_importance",
    "correlated_groups",
    "covered_importance",
    "drop_column_importance",
    "feature_dependence",
    "feature_importance_permutation",
    "group_only_importance",
    "interaction_importance",
    "local_surrogate",
    "multipass_importance",
    "null_importance",
    "oob_importance",
    "partial_dependence_importance",
    "permutation_importance",
    "plot_comparison",
    "prefix_groups",
    "samplers",
    "search_importance",
    "segment_importance",
    "shapley_importance",
    "shapley_values",
]
