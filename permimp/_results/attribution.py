"""The result of explaining single predictions."""

from dataclasses import KW_ONLY, dataclass, field
from numbers import Real
from typing import Any

import numpy as np

from permimp._results.charts.waterfall import draw_waterfall
from permimp._results.importance import ImportanceResult
from permimp._results.records import Errors, Meaning
from permimp._results.tables import as_frame, wrapped_notes
from permimp._results.text import capitalised, counted, shorten
from permimp._utils.arrays import Array
from permimp._utils.checks import is_integer


@dataclass(eq=False, repr=False)
class Attribution:
    """What each group adds to each row's output. ``shapley_values`` and ``local_surrogate``
    return it.

    Attributes
    ----------
    names : list of str
        The groups.
    values : ndarray of shape (n_rows, n_groups) or (n_rows, n_groups, n_outputs)
    base_values : ndarray of shape (n_rows,) or (n_rows, n_outputs)
        With the Shapley values of a row, they sum to its output.
    algorithm : str
        What ran, such as ``"trees"``.
    notes : list of str
        The background, whether the values are sampled, and why anything faster was declined.
    fidelity : ndarray of shape (n_rows,) or None
        From ``local_surrogate``, the weighted R² of each row's linear model.
    """

    # These fields are what a pickle holds. A new one needs a default, and none may be renamed.
    names: list[str]
    values: Array
    base_values: Array
    _: KW_ONLY
    algorithm: str
    notes: list[str] = field(default_factory=list)
    fidelity: Array | None = None
    _groups: dict[str, list[int]]
    _inputs: list[Array | None]  # the rows' values, for each group of one column
    _quantity: str  # what a value is
    _response: str  # what the model gives
    _outputs: list[str]  # their names, such as "class 2"

    def importance(self) -> ImportanceResult:
        """Return each group's mean absolute value, over the rows and the outputs."""
        means = np.abs(self._by_output).mean(axis=(0, 2))
        return ImportanceResult(
            list(self.names),
            dict(self._groups),
            means[:, None],
            baseline=np.nan,
            scoring=self._response,
            algorithm=self.algorithm,
            notes=list(self.notes),
            rows=np.arange(len(self.values)),
            _meaning=Meaning(quantity=f"mean absolute {self._quantity} for the {{metric}}"),
            _errors=Errors(
                missing_because="It describes the model, and tests nothing against y. Use "
                "permutation_importance for that."
            ),
        )

    @property
    def _by_output(self) -> Array:
        return self.values.reshape(*self.values.shape[:2], -1)

    def to_frame(self, library: str = "pandas") -> Any:
        """Return the values, with one row for each row of X and one column for each group.

        With several outputs, a group has a column for each, such as ``"age [class 2]"``.

        Parameters
        ----------
        library : {"pandas", "polars"}
        """
        columns = {
            name if self.values.ndim == 2 else f"{name} [{output}]": self._by_output[:, g, k]
            for g, name in enumerate(self.names)
            for k, output in enumerate(self._outputs)
        }
        return as_frame(columns, library)

    def to_shap(self) -> Any:
        """Return a ``shap.Explanation``, for the charts in ``shap.plots``."""
        try:
            import shap
        except ImportError as error:
            raise ImportError("to_shap needs the shap package. Install it.") from error
        numbers = np.full(self.values.shape[:2], np.nan)
        shown = np.full(numbers.shape, "", dtype=object)
        for g, values in enumerate(self._inputs):
            if values is not None:
                shown[:, g] = values
                numbers[:, g] = values if values.dtype.kind in "fiub" else np.nan
        plain = all(values is not None and values.dtype.kind in "fiub" for values in self._inputs)
        return shap.Explanation(
            self.values.copy(),
            self.base_values.copy(),
            numbers,
            None if plain else shown,
            feature_names=list(self.names),
        )

    def plot(
        self, row: int = 0, *, output: int | None = None, top: int | None = 10, ax: Any = None
    ) -> Any:
        """Draw one row as a waterfall, and return the matplotlib axes.

        Parameters
        ----------
        row : int, default=0
            The position of the row in X.
        output : int, optional
            The class or target, by position. By default the one that is highest for this row.
        top : int or None, default=10
            Draw only this many groups, and the others as one step.
        ax : matplotlib axes, optional
        """
        _check_position("row", row, len(self.values))
        values, bases = self._by_output[row], np.atleast_1d(self.base_values[row])
        output = int(np.argmax(bases + values.sum(axis=0))) if output is None else output
        _check_position("output", output, len(bases))
        names = [
            name if given is None else f"{shorten(name, 28)} = {_as_text(given[row])}"
            for name, given in zip(self.names, self._inputs, strict=True)
        ]
        label = capitalised(
            " of ".join(filter(None, [self._response, shorten(self._outputs[output], 30)]))
        )
        label += f", row {row}: {self._quantity}s"
        label += "" if self.fidelity is None else f" (fidelity {self.fidelity[row]:.2f})"
        return draw_waterfall(names, values[:, output], bases[output], label, top, ax)

    def __repr__(self) -> str:
        sizes = map(counted, self.values.shape, ("row", "group", "output"))
        means = self.importance().importances_mean
        largest = [f"{shorten(self.names[g], 18)} {means[g]:.3g}" for g in np.argsort(-means)[:3]]
        lines = [
            f"{capitalised(self._quantity)}s for the {self._response}: {' × '.join(sizes)}",
            f"Largest on average: {', '.join(largest)}",
        ]
        if self.fidelity is not None:
            lines.append(f"Mean fidelity: {self.fidelity.mean():.2f}")
        return "\n".join(lines + wrapped_notes(self.notes))


def _check_position(name: str, value: Any, count: int) -> None:
    if not (is_integer(value) and -count <= value < count):
        raise ValueError(f"{name} must be a position from 0 to {count - 1}; got {value!r}.")


def _as_text(value: Any) -> str:
    fraction = isinstance(value, Real) and not float(value).is_integer()
    text = f"{value:.4g}" if fraction else str(value).removesuffix(".0")
    return "missing" if text in ("nan", "None", "<NA>", "NaT") else shorten(text, 16)


Attribution.__module__ = "permimp"
