"""What the selectors share: routing, ``transform``, prediction and tags."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
from narwhals.dependencies import is_dask_dataframe
from sklearn import get_config
from sklearn.base import BaseEstimator, MetaEstimatorMixin
from sklearn.feature_selection import SelectorMixin
from sklearn.metrics import check_scoring
from sklearn.utils import TransformerTags
from sklearn.utils.metadata_routing import UNUSED, MetadataRouter, MethodMapping, process_routing
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted, validate_data

from permimp._data import Dataset, Groups, Table, as_table, find_named_column
from permimp._models.rankers import qid_column, with_queries
from permimp._models.wrappers import RESPONSES, may_take_nan, tags_of, unwrap
from permimp._refitting.fitting import Trainer
from permimp._scoring.scorers import routing_of_ndcg
from permimp._utils.arrays import Array
from permimp._utils.errors import warn
from permimp._utils.seeds import make_cloneable


def set_apart(
    always_keep: Any, groups: Groups, estimator: Any, data: Dataset
) -> tuple[Groups, Groups]:
    """Return the groups that are always kept, and the candidates. No group is cut in two."""
    is_kept = np.zeros(data.table.n_columns, dtype=bool)
    for item in _items(always_keep):
        if isinstance(item, str) and item in groups:
            is_kept[groups[item]] = True
        else:
            is_kept[find_named_column(item, data, "always_keep")] = True
    qid = qid_column(estimator, data)
    if qid is not None:
        is_kept[qid] = True

    kept = {name: columns for name, columns in groups.items() if is_kept[columns].any()}
    candidates = {name: columns for name, columns in groups.items() if name not in kept}
    if not candidates:
        raise ValueError(
            "always_keep reaches every group of columns, so nothing is left to select from. "
            "Name fewer columns."
        )
    return kept, candidates


def _items(always_keep: Any) -> list[Any]:
    """List the names and positions. An inner tuple stays whole, as the label of a column."""
    if always_keep is None:
        return []
    if isinstance(always_keep, str) or not isinstance(always_keep, Iterable):
        return [always_keep]
    items: list[Any] = []
    for item in always_keep:
        items += [item] if isinstance(item, tuple | None) else _items(item)
    return items


def _model_has(name: str) -> Callable[["BaseSelector"], bool]:
    def check(self: "BaseSelector") -> bool:
        if not self._keeps_model:
            raise AttributeError(f"With folds and refit=False there is no model to {name} with.")
        return hasattr(getattr(self, "estimator_", self.estimator), name)

    return check


def _from_fit(callee: str) -> MethodMapping:
    mapping = MethodMapping().add(caller="fit", callee=callee)
    return mapping.add(caller="fit_transform", callee=callee)


def _with_weights(data: Dataset, sample_weight: Any) -> Dataset:
    checked = Dataset.check(data.table.native, sample_weight=sample_weight)
    return replace(data, weights=checked.weights)


class BaseSelector(SelectorMixin, MetaEstimatorMixin, BaseEstimator):
    """A selector around a model. A subclass adds ``fit`` and ``_get_support_mask``."""

    estimator: Any
    scoring: Any
    cv: Any
    refit: bool

    # These defaults are for selectors that older versions pickled.
    always_keep: Any = None
    max_samples: float = 1.0
    tol: float | None = None

    _to_keep_more: ClassVar[str] = ""  # the cure when nothing is selected

    # scikit-learn takes the alpha of a regressor without this attribute for a penalty.
    alphas = None

    # With metadata routing on, the selector itself uses only groups, for its standard errors.
    __metadata_request__fit: ClassVar = {"sample_weight": UNUSED, "groups": True}
    __metadata_request__score: ClassVar = {"sample_weight": UNUSED}

    @property
    def _mode(self) -> str:
        """Say where the measured rows come from: "folds", "prefit" or "oob"."""
        return "folds"

    @property
    def _keeps_model(self) -> bool:
        return self._mode != "folds" or bool(self.refit)

    def _route(
        self, X: Any, y: Any, sample_weight: Any, groups: Any, params: dict[str, Any]
    ) -> tuple[Trainer, dict[str, Any]]:
        """Return the data and the parameters of fit, as a trainer, and those of split."""
        data = Dataset.check(X, y, groups=groups)
        if self._mode != "prefit":
            data = with_queries(self.estimator, data, params)
        if get_config()["enable_metadata_routing"]:
            named = {"sample_weight": sample_weight, "groups": groups}
            given = {name: value for name, value in named.items() if value is not None}
            return self._route_by_request(data, params | given)

        data = _with_weights(data, sample_weight)
        if self._mode != "prefit":
            return Trainer.of(self.estimator, data, params), {"groups": groups}
        if params:
            raise TypeError(f'With cv="prefit" nothing is fitted, so {list(params)} has no use.')
        return Trainer(self.estimator, data, {}), {}

    def _route_by_request(
        self, data: Dataset, params: dict[str, Any]
    ) -> tuple[Trainer, dict[str, Any]]:
        routed = process_routing(self, "fit", **params)
        score_params = dict(routed["scorer"]["score"])
        fit_params = dict(routed["estimator"]["fit"]) if self._mode != "prefit" else {}
        split_params = dict(routed["splitter"]["split"]) if self._mode == "folds" else {}
        data = _with_weights(data, score_params.pop("sample_weight", None))
        data = replace(data, params=score_params)
        return Trainer(
            self.estimator, data, fit_params, routed=self._mode != "prefit"
        ), split_params

    def _store(self, data: Dataset, **attributes: Any) -> None:
        """Replace what an earlier fit left. An attribute that is None is left out."""
        named = all(isinstance(label, str) for label in data.table.labels or [None])
        attributes["feature_names_in_"] = np.array(data.names, dtype=object) if named else None
        attributes["n_features_in_"] = data.table.n_columns
        for name, value in attributes.items():
            if value is not None:
                setattr(self, name, value)
            elif hasattr(self, name):
                delattr(self, name)

    def transform(self, X: Any) -> Any:
        """Return the selected columns, in the container and with the dtypes of X."""
        if is_dask_dataframe(X):
            kept = self.transform(X.head(0))
            return X[list(kept.columns)]
        table = self._checked(X)
        support = self._get_support_mask()
        if not support.any():
            warn(f"No features were selected. {self._to_keep_more}")
        return table.select(np.flatnonzero(support))

    def _checked(self, X: Any) -> Table:
        check_is_fitted(self)
        table = as_table(X)
        if table.is_matrix and all(isinstance(label, str) for label in table.labels or ()):
            validate_data(self, X, reset=False, skip_check_array=True)
        if table.n_columns != self.n_features_in_:
            raise ValueError(
                f"X has {table.n_columns} features, but {type(self).__name__} is expecting "
                f"{self.n_features_in_} features as input. Reshape your data if it is one row."
            )
        return table

    def _model_input(self, X: Any) -> Any:
        """Return what ``estimator_`` is called with."""
        return X

    def _ask_model(self, method: str, X: Any, *args: Any, **params: Any) -> Any:
        check_is_fitted(self)
        if get_config()["enable_metadata_routing"]:
            params = process_routing(self, method, **params)["estimator"][method]
        return getattr(self.estimator_, method)(self._model_input(X), *args, **params)

    @available_if(_model_has("predict"))
    def predict(self, X: Any, **params: Any) -> Any:
        """Predict with ``estimator_``."""
        return self._ask_model("predict", X, **params)

    @available_if(_model_has("predict_proba"))
    def predict_proba(self, X: Any, **params: Any) -> Any:
        """Predict class probabilities with ``estimator_``."""
        return self._ask_model("predict_proba", X, **params)

    @available_if(_model_has("predict_log_proba"))
    def predict_log_proba(self, X: Any, **params: Any) -> Any:
        """Predict the logarithms of class probabilities with ``estimator_``."""
        return self._ask_model("predict_log_proba", X, **params)

    @available_if(_model_has("decision_function"))
    def decision_function(self, X: Any, **params: Any) -> Any:
        """Return the decision function of ``estimator_``."""
        return self._ask_model("decision_function", X, **params)

    @available_if(_model_has("score"))
    def score(self, X: Any, y: Any = None, sample_weight: Any = None, **params: Any) -> float:
        """Return the score of ``estimator_``, by its own ``score`` method."""
        if sample_weight is not None:
            params["sample_weight"] = sample_weight
        return self._ask_model("score", X, y, **params)

    @property
    def classes_(self) -> Array:
        """The classes of ``estimator_``."""
        return self.estimator_.classes_

    def get_metadata_routing(self) -> MetadataRouter:
        """Route to the estimator, the scorer and the splitter."""
        prefit = self._mode == "prefit"
        model = unwrap(self.estimator) if prefit else self.estimator
        to_model = MethodMapping() if prefit else _from_fit("fit")
        for method in (*RESPONSES, "score"):
            to_model.add(caller=method, callee=method)
        # A metric that the caller did not choose gets what the model's own score has asked for.
        own = self.scoring in (None, "auto")
        scorer = routing_of_ndcg(model, self.scoring)
        if scorer is None:
            scorer = (
                check_scoring(model, allow_none=True) if own else check_scoring(None, self.scoring)
            )
        return (
            MetadataRouter(owner=type(self).__name__)
            .add_self_request(self)
            .add(estimator=model, method_mapping=to_model)
            .add(scorer=scorer, method_mapping=_from_fit("score"))
            .add(splitter=self.cv, method_mapping=_from_fit("split"))
        )

    def __sklearn_clone__(self) -> Self:
        return BaseEstimator.__sklearn_clone__(make_cloneable(self))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        inner = copy.deepcopy(tags_of(self.estimator))
        if inner is not None:
            tags.input_tags = inner.input_tags
            tags.target_tags = inner.target_tags
            tags.non_deterministic = inner.non_deterministic
            if self._keeps_model:
                tags.estimator_type = inner.estimator_type
                tags.classifier_tags = inner.classifier_tags
                tags.regressor_tags = inner.regressor_tags
        tags.input_tags.allow_nan = may_take_nan(self.estimator)
        tags.no_validation = not self._keeps_model  # without a model, nothing checks X
        tags.transformer_tags = TransformerTags(preserves_dtype=["float64", "float32"])
        return tags
