"""The result of every method."""

from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass, field, replace
from difflib import get_close_matches
from typing import Any

import numpy as np

from permimp._data.dataset import split_by_label
from permimp._inference.intervals import (
    correct,
    interval,
    mirror_p_values,
    null_p_values,
    t_p_values,
)
from permimp._inference.standard_errors import difference_error
from permimp._results.clusters import cut_result
from permimp._results.records import Errors, Meaning, RowDetails, from_stored, to_stored
from permimp._results.views import Displayed
from permimp._utils.arrays import Array
from permimp._utils.checks import check_choice, check_share
from permimp._utils.errors import listing

_KEYS = ("importances_mean", "importances_std", "importances")


@dataclass(eq=False, repr=False)
class ImportanceResult(Displayed):
    """The importance of each group of columns. The methods of permimp return it.

    Attributes
    ----------
    names : list of str
        The groups, in the order of every array here.
    groups : dict
        From each name to the positions of its columns.
    importances : ndarray of shape (n_groups, n_repeats)
        Baseline score minus shuffled score. With folds, the first fold's repeats come first.
    baseline : float
        The score without a shuffle. NaN for a method that has no score.
    scoring : str
        The name of the metric.
    algorithm : str
        What ran, such as ``"trees"`` or ``"pipeline+linear"``.
    notes : list of str
        What was done otherwise than usual, and why. An ordinary call has none.
    folds : list of ImportanceResult
        One result for each fold. Empty without folds.
    standard_error : ndarray of shape (n_groups,) or None
        The sampling error over rows, which is more than the noise of shuffling. None where it
        would be wrong, as on the model's training rows: ``confidence_interval`` then says why.
    row_importances : ndarray of shape (n_rows, n_groups) or None
        With ``per_row=True``, each measured row's rise in loss. Their mean, under the weights of
        the metric, is ``importances_mean``.
    rows : ndarray of shape (n_rows,) or None
        The positions in X of the measured rows, in the order of ``row_importances``. With folds,
        the first fold's rows come first.
    n_rows : ndarray of shape (n_groups,) or None
        With ``tol`` or ``max_time``, how many rows each group was measured on.
    curves : dict or None
        From ``partial_dependence_importance``, a dict from name to ``(values, means)`` for the
        groups of one column, in the order of the values. Without ``grid_resolution``, numbers are
        thinned to 200 points, and labels to the 200 commonest.
    surfaces : dict or None
        From the same, a dict from name to ``(first values, second values, means)`` for the groups
        of two columns. ``means[i, j]`` is for the i-th first and the j-th second value.
    order : list of str or None
        From ``multipass_importance``, the names as they were chosen.
    parents : dict or None
        From ``cluster_importance``, the name of each node's parent, which is None for the root.
    null_importances : ndarray of shape (n_groups, n_permutations) or None
        From ``null_importance``, the values for a shuffled y.
    """

    # These fields are what a pickle holds. A new one needs a default, and none may be renamed.
    names: list[str]
    groups: dict[str, list[int]]
    importances: Array
    _: KW_ONLY
    baseline: float
    scoring: str
    algorithm: str
    notes: list[str] = field(default_factory=list)
    folds: list["ImportanceResult"] = field(default_factory=list)
    standard_error: Array | None = None
    row_importances: Array | None = None
    rows: Array | None = None
    n_rows: Array | None = None
    curves: dict[str, tuple[Array, Array]] | None = None
    surfaces: dict[str, tuple[Array, Array, Array]] | None = None
    order: list[str] | None = None
    parents: dict[str, str | None] | None = None
    null_importances: Array | None = None
    _meaning: Meaning = field(default_factory=Meaning)
    _errors: Errors = field(default_factory=Errors)

    def __getstate__(self) -> dict[str, Any]:
        return to_stored(vars(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(from_stored(state))

    @property
    def importances_mean(self) -> Array:
        """The mean over the columns of ``importances``."""
        return self.importances.mean(axis=1)

    @property
    def importances_std(self) -> Array:
        """The standard deviation over the columns of ``importances``. It is no standard error."""
        return self.importances.std(axis=1)

    def keys(self) -> tuple[str, ...]:
        """Return the keys that scikit-learn's result has, for ``result[key]``."""
        return _KEYS

    def values(self) -> tuple[Array, ...]:
        """Return the arrays that scikit-learn's result holds, in the order of ``keys``."""
        return tuple(self[key] for key in _KEYS)

    def items(self) -> tuple[tuple[str, Array], ...]:
        """Return the pairs of ``keys`` and ``values``."""
        return tuple((key, self[key]) for key in _KEYS)

    def get(self, key: str, default: Any = None) -> Any:
        """Return ``result[key]``, or ``default`` if it is not one of ``keys``."""
        return self[key] if key in _KEYS else default

    def __len__(self) -> int:
        return len(_KEYS)

    def __contains__(self, key: object) -> bool:
        return key in _KEYS

    def __getitem__(self, key: str) -> Array:
        if key not in _KEYS:
            raise KeyError(f"{key!r} is not one of {_KEYS}. For a table, call to_frame().")
        return getattr(self, key)

    def __iter__(self) -> Iterator[str]:
        return iter(_KEYS)

    def _error_and_dof(self, wanted: str) -> tuple[Array, Array]:
        if self.standard_error is None or self._errors.dof is None:
            raise ValueError(f"This result has no {wanted}. {self._errors.missing_because}")
        return self.standard_error, self._errors.dof

    def confidence_interval(self, level: float = 0.95) -> Array:
        """Return lower and upper bounds, of shape (n_groups, 2).

        They are for the importance of this fitted model in the population that the measured rows
        came from. Where a few rows have large losses, the upper bound lies further out.
        """
        check_share("level", level)
        error, dof = self._error_and_dof("intervals")
        return interval(self.importances_mean, error, dof, self._errors.skew, level)

    def p_values(self, correction: str | None = None, *, method: str | None = None) -> Array:
        """Return one-sided p-values, for the hypothesis that a group's importance is at most 0.

        Parameters
        ----------
        correction : {None, "bh", "holm"}
            For testing many groups: Benjamini-Hochberg bounds the share of false discoveries, and
            Holm the chance of any.
        method : {None, "mirror"}
            By default a t-test, or for ``null_importance`` a count. ``"mirror"`` takes the null
            distribution from the negative importances, and needs very many columns.
        """
        check_choice("correction", correction, (None, "bh", "holm"))
        means = self.importances_mean
        if self.null_importances is not None:
            if method is not None:
                raise ValueError(
                    f"The p-values of null_importance are counted, so drop method={method!r}. "
                    'For many columns, use p_values("bh") or p_values("holm").'
                )
            return null_p_values(means, self.null_importances, correction)
        check_choice("method", method, (None, "mirror"))
        if method is None:
            p_values = t_p_values(means, *self._error_and_dof("p-values"))
        elif self._errors.takes_mirror:
            p_values = mirror_p_values(means)
        else:
            raise ValueError(
                'method="mirror" is for permutation and corrected impurity importance. '
                + self._errors.missing_because
            )
        return correct(p_values, correction)

    def difference(self, a: str, b: str) -> "ImportanceResult":
        """Return a result with one group: the importance of ``a`` minus that of ``b``.

        Its interval and p-value are paired, since both were measured on the same rows. A small
        p-value says that ``a`` matters more than ``b``.

        Parameters
        ----------
        a, b : str
            Two of ``names``.
        """
        first = self._position(a)
        second = self._position(b)
        name = f"{a} - {b}"
        errors = self._paired_errors([first, second])
        row_importances = None
        if self.row_importances is not None:
            row_importances = np.diff(self.row_importances[:, [second, first]])
        return ImportanceResult(
            [name],
            {name: sorted({*self.groups[a], *self.groups[b]})},
            self.importances[[first]] - self.importances[[second]],
            baseline=self.baseline,
            scoring=self.scoring,
            algorithm=self.algorithm,
            notes=list(self.notes),
            folds=[fold.difference(a, b) for fold in self.folds],
            standard_error=errors.standard_error,
            row_importances=row_importances,
            rows=self.rows,
            _meaning=replace(
                self._meaning, best=None, row_details=None, curve_details={}, pairs={}
            ),
            _errors=errors,
        )

    def _paired_errors(self, pair: list[int]) -> Errors:
        errors = self._errors
        if errors.batches is None or errors.dof is None:
            reason = errors.missing_because or "It was stored by version 0.1. Measure again."
            return Errors(missing_because=reason)
        error, dof, skew = difference_error(errors.batches[pair], errors.dof[pair])
        return Errors(standard_error=np.array([error]), dof=np.array([dof]), skew=np.array([skew]))

    def _position(self, name: str) -> int:
        if isinstance(name, str) and name in self.names:
            return self.names.index(name)
        close = get_close_matches(str(name), self.names)
        hint = f"Did you mean {listing(close)}?" if close else f"It has {listing(self.names)}."
        raise ValueError(f"This result has no group named {name!r}. {hint}")

    def cut(self, threshold: float = 0.7) -> "ImportanceResult":
        """Return the clusters of ``cluster_importance`` at one level. Nothing is measured again.

        Parameters
        ----------
        threshold : float, default=0.7
            The least mean association at which two clusters join, as in ``correlated_groups``.
        """
        return cut_result(self, threshold)

    def scaled(self, kind: str) -> Array:
        """Return one value per group, on another scale.

        Parameters
        ----------
        kind : {"percent", "top", "ratio"}
            ``"percent"`` clips at 0 and sums to 100. ``"top"`` divides by the largest. ``"ratio"``
            is shuffled loss over baseline loss, where the loss of a score is 1 minus it.
        """
        check_choice("kind", kind, ("percent", "top", "ratio"))
        means = self.importances_mean
        if kind == "ratio":
            if self._meaning.best is None:
                raise ValueError(
                    f'scaled("ratio") needs drops in a metric whose best value is known, and '
                    f'these are "{self._label}". Use "percent" or "top", or a built-in metric.'
                )
            if self.baseline >= self._meaning.best:
                raise ValueError(
                    'scaled("ratio") would divide by a baseline loss of 0. Measure held-out '
                    'rows, or use "percent" or "top".'
                )
            return 1 + means / (self._meaning.best - self.baseline)
        if not (means > 0).any():
            raise ValueError(
                f"scaled({kind!r}) needs a positive importance, and there is none. "
                "Read importances_mean instead."
            )
        if kind == "top":
            return means / np.nanmax(means)
        clipped = means.clip(0)
        return 100 * clipped / np.nansum(clipped)

    def by(self, labels: Any) -> dict[Any, "ImportanceResult"]:
        """Return one result for each class or segment of the rows. It needs ``per_row=True``.

        Donors still come from all the rows, and R² keeps the variance of them all, so the
        segments' importances average to the whole. For donors from the segment itself, and for
        intervals, use ``segment_importance``.

        Parameters
        ----------
        labels : array-like
            One label for each row of X.
        """
        details = self._meaning.row_details
        if self.row_importances is None or details is None:
            raise ValueError("by needs each row's importance. Measure again with per_row=True.")
        segments = split_by_label(labels, details.n_given, self.rows)
        return {
            label: self._segment(members, details)
            for label, members in segments.items()
            if details.weights[members].any()
        }

    def _segment(self, members: Array, details: RowDetails) -> "ImportanceResult":
        assert self.rows is not None
        assert self.row_importances is not None
        weights = details.weights[members]
        shares = weights / weights.sum()
        return ImportanceResult(
            list(self.names),
            dict(self.groups),
            (shares @ self.row_importances[members])[:, None],
            baseline=float((self._meaning.best or 0) - shares @ details.losses[members]),
            scoring=self.scoring,
            algorithm=self.algorithm,
            rows=self.rows[members],
            _meaning=replace(self._meaning, column="segment", row_details=None),
            _errors=Errors(
                missing_because="For intervals on each segment, use segment_importance."
            ),
        )


ImportanceResult.__module__ = "permimp"
