"""What is known of each metric, under the name of its function."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import sklearn.metrics

from permimp._scoring.metrics import (
    classification,
    queries,
    ranking,
    regression,
    steadied,
)
from permimp._scoring.metrics.metric import Scores


@dataclass(frozen=True)
class MetricFacts:
    """One line of the table.

    ``row_loss`` builds a ``RowLoss`` from a ``Target`` and the scorer's options, and ``influence``
    builds a ``Statistic``. A metric with neither is scored by scikit-learn, a shuffle at a time.
    """

    title: str
    needs: Literal["numbers", "labels", "clusters", "probabilities", "raw scores", "ranks"]
    best: float | None  # the value for a perfect model
    row_loss: Callable[..., Scores] | None = None
    influence: Callable[..., Scores] | None = None
    needs_varied_y: bool = False  # it is undefined where all rows have the same target

    @property
    def is_loss(self) -> bool:
        return self.best == 0


METRICS = {
    # Regression
    "r2_score": MetricFacts("R²", "numbers", 1, regression.r2_score, needs_varied_y=True),
    "pooled_r2_score": MetricFacts("R²", "numbers", 1, steadied.pooled_r2_by_row),
    "d2_tweedie_score": MetricFacts(
        "D²", "numbers", 1, regression.d2_tweedie_score, needs_varied_y=True
    ),
    "d2_absolute_error_score": MetricFacts(
        "D² of absolute error", "numbers", 1, needs_varied_y=True
    ),
    "d2_pinball_score": MetricFacts("D² of pinball loss", "numbers", 1, needs_varied_y=True),
    "explained_variance_score": MetricFacts(
        "explained variance", "numbers", 1, needs_varied_y=True
    ),
    "mean_squared_error": MetricFacts(
        "mean squared error", "numbers", 0, regression.mean_squared_error
    ),
    "root_mean_squared_error": MetricFacts(
        "RMSE", "numbers", 0, influence=regression.root_mean_squared_error
    ),
    "mean_squared_log_error": MetricFacts(
        "mean squared log error", "numbers", 0, regression.mean_squared_log_error
    ),
    "root_mean_squared_log_error": MetricFacts(
        "RMSLE", "numbers", 0, influence=regression.root_mean_squared_log_error
    ),
    "mean_absolute_error": MetricFacts(
        "mean absolute error", "numbers", 0, regression.mean_absolute_error
    ),
    "mean_absolute_percentage_error": MetricFacts(
        "MAPE", "numbers", 0, regression.mean_absolute_percentage_error
    ),
    "mean_poisson_deviance": MetricFacts(
        "Poisson deviance", "numbers", 0, regression.mean_poisson_deviance
    ),
    "mean_gamma_deviance": MetricFacts(
        "gamma deviance", "numbers", 0, regression.mean_gamma_deviance
    ),
    "mean_tweedie_deviance": MetricFacts(
        "Tweedie deviance", "numbers", 0, regression.mean_tweedie_deviance
    ),
    "mean_pinball_loss": MetricFacts("pinball loss", "numbers", 0, regression.mean_pinball_loss),
    "median_absolute_error": MetricFacts("median absolute error", "numbers", 0),
    "max_error": MetricFacts("maximum error", "numbers", 0),
    # Predicted classes
    "accuracy_score": MetricFacts("accuracy", "labels", 1, classification.accuracy_score),
    "balanced_accuracy_score": MetricFacts(
        "balanced accuracy", "labels", 1, classification.balanced_accuracy_score
    ),
    "f1_score": MetricFacts("F1", "labels", 1, influence=classification.f1_score),
    "fbeta_score": MetricFacts("F-beta", "labels", 1, influence=classification.fbeta_score),
    "precision_score": MetricFacts(
        "precision", "labels", 1, influence=classification.precision_score
    ),
    "recall_score": MetricFacts("recall", "labels", 1, influence=classification.recall_score),
    "matthews_corrcoef": MetricFacts(
        "MCC", "labels", 1, influence=classification.matthews_corrcoef, needs_varied_y=True
    ),
    "cohen_kappa_score": MetricFacts("Cohen's kappa", "labels", 1, needs_varied_y=True),
    "jaccard_score": MetricFacts("Jaccard index", "labels", 1),
    "hamming_loss": MetricFacts("Hamming loss", "labels", 0),
    "zero_one_loss": MetricFacts("error rate", "labels", 0),
    "positive_likelihood_ratio": MetricFacts("positive likelihood ratio", "labels", None),
    "negative_likelihood_ratio": MetricFacts("negative likelihood ratio", "labels", 0),
    # Probabilities and raw scores
    "log_loss": MetricFacts("log loss", "probabilities", 0, classification.log_loss),
    "capped_log_loss": MetricFacts(
        "capped log loss", "probabilities", 0, steadied.capped_log_loss_by_row
    ),
    "brier_score_loss": MetricFacts(
        "Brier score", "probabilities", 0, classification.brier_score_loss
    ),
    "d2_log_loss_score": MetricFacts("D² of log loss", "probabilities", 1, needs_varied_y=True),
    "d2_brier_score": MetricFacts("D² of Brier score", "probabilities", 1, needs_varied_y=True),
    "hinge_loss": MetricFacts("hinge loss", "raw scores", 0),
    # The order of the outputs
    "roc_auc_score": MetricFacts(
        "ROC AUC", "ranks", 1, influence=ranking.roc_auc_score, needs_varied_y=True
    ),
    "average_precision_score": MetricFacts(
        "average precision",
        "ranks",
        1,
        influence=ranking.average_precision_score,
        needs_varied_y=True,
    ),
    "top_k_accuracy_score": MetricFacts("top-k accuracy", "ranks", 1),
    "ndcg_score": MetricFacts("NDCG", "ranks", 1),
    "mean_ndcg": MetricFacts("NDCG", "ranks", 1, influence=queries.MeanNdcg),
    "concordance_index": MetricFacts(
        "concordance index", "ranks", 1, influence=ranking.Concordance
    ),
    "label_ranking_average_precision_score": MetricFacts("label ranking precision", "ranks", 1),
    "label_ranking_loss": MetricFacts("label ranking loss", "ranks", 0),
    # Clusters
    "rand_score": MetricFacts("Rand index", "clusters", 1),
    "adjusted_rand_score": MetricFacts("adjusted Rand index", "clusters", 1),
    "mutual_info_score": MetricFacts("mutual information", "clusters", None),
    "adjusted_mutual_info_score": MetricFacts("adjusted mutual information", "clusters", 1),
    "normalized_mutual_info_score": MetricFacts("normalized mutual information", "clusters", 1),
    "homogeneity_score": MetricFacts("homogeneity", "clusters", 1),
    "completeness_score": MetricFacts("completeness", "clusters", 1),
    "v_measure_score": MetricFacts("V-measure", "clusters", 1),
    "fowlkes_mallows_score": MetricFacts("Fowlkes-Mallows index", "clusters", 1),
}

# The likelihood ratios have their functions only in the module of ``get_scorer``.
_MODULES = (
    sklearn.metrics,
    inspect.getmodule(sklearn.metrics.get_scorer),
    steadied,
    queries,
    ranking,
)


def facts_of(metric: Callable[..., float]) -> MetricFacts | None:
    """Look up the function itself. A wrapper can copy its name, and compute something else."""
    name = getattr(metric, "__name__", "")
    if name in METRICS and any(getattr(module, name, None) is metric for module in _MODULES):
        return METRICS[name]
    return None
