"""The result of explaining single predictions."""

from dataclasses import KW_ONLY, dataclass, field
from numbers import Number
from typing import Any

import numpy as np

from permimp._results.charts.bars import draw_waterfall
from permimp._results.importance import ImportanceResult
from permimp._results.records import Errors, Meaning
from permimp._results.tables import as_frame, wrapped_notes
from permimp._results.text import (
    capitalised,
    counted,
    distinct_texts,
    is_missing,
    shorten,
    value_text,
)
from permimp._utils.arrays import Array
from permimp._utils.checks import is_integer

_LONGEST_NAME = 24
_LONGEST_VALUE = 16
_N_LARGEST = 3  # groups that the text names
_MOST_OUTPUTS = 6  # whose fidelity the text gives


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
        Anything unusual that was done, such as declining a faster algorithm.
    fidelity : ndarray of shape (n_rows,) or None
        From ``local_surrogate``, the weighted R² of each row's linear model, over all outputs.
    fidelity_by_output : ndarray of shape (n_rows,) or (n_rows, n_outputs), or None
        The same for each output on its own.
    """

    # These fields are what a pickle holds. A new one needs a default, and none may be renamed.
    names: list[str]
    values: Array
    base_values: Array
    _: KW_ONLY
    algorithm: str
    notes: list[str] = field(default_factory=list)
    fidelity: Array | None = None
    fidelity_by_output: Array | None = None
    _groups: dict[str, list[int]]
    _inputs: list[Array | None]  # the rows' values, for each group of one column
    _quantity: str  # what a value is
    _response: str  # what the model gives
    _outputs: list[str]  # their names, such as "class 2"
    _levels: list[list[Any] | None] | None = None  # for each group of one category column
    _bin_edges: list[Array | None] | None = None  # for each group that a surrogate cut into bins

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
        """Return a ``shap.Explanation``, for the charts in ``shap.plots``.

        For labels, its ``data`` has the codes of the levels, and ``display_data`` their names.
        """
        try:
            import shap
        except ImportError as error:
            raise ImportError("to_shap needs the shap package. Install it.") from error
        numbers = np.full(self.values.shape[:2], np.nan)
        shown = np.full(numbers.shape, "", dtype=object)
        for group, values in enumerate(self._inputs):
            if values is not None:
                levels = self._levels[group] if self._levels else None
                numbers[:, group], shown[:, group] = _for_shap(values, levels)
        all_numbers = all(
            values is not None and values.dtype.kind in "fiub" for values in self._inputs
        )
        return shap.Explanation(
            self.values.copy(),
            base_values=self.base_values.copy(),
            data=numbers,
            display_data=None if all_numbers else shown,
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
        values = self._by_output[row]
        bases = np.atleast_1d(self.base_values[row])
        if output is None:
            output = int(np.argmax(bases + values.sum(axis=0)))
        _check_position("output", output, len(bases))

        label = capitalised(self._response)
        if self._outputs[output]:
            label += f" of {shorten(self._outputs[output], _LONGEST_NAME)}"
        label += f", row {row}: {self._quantity}s"
        if self.fidelity_by_output is not None:
            label += f" (fidelity {np.atleast_1d(self.fidelity_by_output[row])[output]:.2f})"
        elif self.fidelity is not None:  # as stored by version 0.2
            label += f" (fidelity {self.fidelity[row]:.2f})"
        names = [self._describe(group, row) for group in range(len(self.names))]
        return draw_waterfall(
            names, values[:, output], base=bases[output], label=label, top=top, ax=ax
        )

    def _describe(self, group: int, row: int) -> str:
        """Name a group with the row's value, or with its bin, as in "claims > 0"."""
        values = self._inputs[group]
        if values is None:
            return self.names[group]
        name = shorten(self.names[group], _LONGEST_NAME)
        edges = self._bin_edges[group] if self._bin_edges else None
        if edges is None or is_missing(values[row]):
            return f"{name} = {shorten(value_text(values[row]), _LONGEST_VALUE)}"
        return _describe_bin(name, values[row], np.unique(edges))

    def __repr__(self) -> str:
        sizes = map(counted, self.values.shape, ("row", "group", "output"))
        means = self.importance().importances_mean
        largest = [
            f"{shorten(self.names[group], _LONGEST_NAME)} {means[group]:.3g}"
            for group in np.argsort(-means)[:_N_LARGEST]
        ]
        lines = [
            f"{capitalised(self._quantity)}s for the {self._response}: {' × '.join(sizes)}",
            f"Largest on average: {', '.join(largest)}",
        ]
        if self.fidelity is not None:
            lines.append(f"Mean fidelity: {self.fidelity.mean():.2f}{self._fidelity_of_each()}")
        return "\n".join(lines + wrapped_notes(self.notes))

    def _fidelity_of_each(self) -> str:
        if self.fidelity_by_output is None or self.fidelity_by_output.ndim == 1:
            return ""
        means = self.fidelity_by_output.mean(axis=0)
        if len(means) > _MOST_OUTPUTS:
            return f"; by output, from {means.min():.2f} to {means.max():.2f}"
        return "; by output: " + ", ".join(f"{mean:.2f}" for mean in means)


def _check_position(name: str, value: Any, count: int) -> None:
    if not (is_integer(value) and -count <= value < count):
        raise ValueError(f"{name} must be a position from 0 to {count - 1}; got {value!r}.")


def _describe_bin(name: str, value: Any, edges: Array) -> str:
    """A bin holds its upper edge, and not its lower one."""
    texts = distinct_texts(edges, digits=4)
    position = int(np.count_nonzero(edges < value))
    if position == 0:
        return f"{name} ≤ {texts[0]}"
    if position == len(edges):
        return f"{name} > {texts[-1]}"
    return f"{texts[position - 1]} < {name} ≤ {texts[position]}"


def _for_shap(values: Array, levels: list[Any] | None) -> tuple[Array, Array]:
    """Return a column as numbers, and as it should be shown. A missing value is NaN."""
    if values.dtype.kind in "fiub":
        return values, values
    present = np.array([not is_missing(value) for value in values])
    numbers = np.full(len(values), np.nan)
    if levels is None and all(isinstance(value, Number) for value in values[present]):
        numbers[present] = values[present].astype(float)
        return numbers, numbers
    if levels is None:
        levels = sorted(set(values[present]), key=str)
    code_of = {level: code for code, level in enumerate(levels)}
    numbers[present] = [code_of[value] for value in values[present]]
    # shap names the ticks only if the first value is text.
    return numbers, np.array([value_text(value) for value in values], dtype=object)


Attribution.__module__ = "permimp"
