"""What the explanations of single rows share: the background, the outputs and the result."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from permimp._data import Dataset, Groups, Table, as_table, resolve_groups
from permimp._data.column_values import shown_values
from permimp._data.groups import check_disjoint
from permimp._methods.outputs import (
    RAW_SCORE_FIRST,
    RESPONSE_METHODS,
    Observation,
    Outcome,
    find_method,
    observe,
    with_numbers,
)
from permimp._models.model import Model, as_model
from permimp._results.attribution import Attribution
from permimp._utils.arrays import Array
from permimp._utils.checks import check_choice, check_size
from permimp._utils.errors import listing

_BACKGROUND_ROWS = 100
_LEAST_OWN_BACKGROUND = 50  # fewer rows were probably chosen, and so are not typical


@dataclass(frozen=True, kw_only=True)
class ExplainedRows:
    """The caller's arguments, checked. ``table`` starts with X, and holds the background too."""

    model: Model
    method: str
    given: Table  # X alone
    table: Table
    rows: Array  # the positions of X in the table
    background: Array  # and those of the background
    groups: Groups

    @classmethod
    def check(
        cls,
        estimator: Any,
        X: Any,
        background: Any,
        *,
        response_method: str,
        feature_groups: Any,
        feature_names: Any,
        rng: np.random.RandomState,
    ) -> Self:
        check_choice("response_method", response_method, RESPONSE_METHODS)
        if not as_table(X).n_rows:
            raise ValueError("X has no rows to explain.")
        data = Dataset.check(X, feature_names=feature_names, is_batch=True)
        table = data.table
        n_rows = table.n_rows
        if background is not None:
            table = _with_background(table, as_table(background, name="background"))
            donors = np.arange(n_rows, table.n_rows)
        elif n_rows < _LEAST_OWN_BACKGROUND:
            raise ValueError(
                f"X has only {n_rows} of the {_LEAST_OWN_BACKGROUND} rows that it needs to be its "
                "own background. Pass background: typical rows to compare with, such as 100 of "
                "the training rows."
            )
        else:
            donors = np.sort(rng.permutation(n_rows)[:_BACKGROUND_ROWS])
        groups = resolve_groups(feature_groups, table, data.names)
        check_disjoint(groups, data.names)
        check_size("the number of rows in X", n_rows, len(groups))
        model = as_model(estimator, data.table)
        explained = cls(
            model=model,
            method=find_method(model, response_method, RAW_SCORE_FIRST),
            given=data.table,
            table=table,
            rows=np.arange(n_rows),
            background=donors,
            groups=groups,
        )
        with explained._blaming_the_background():
            model, method = with_numbers(model, explained.method, table)
        return replace(explained, model=model, method=method)

    @property
    def columns(self) -> list[Array]:
        """The columns of each group."""
        return list(self.groups.values())

    @property
    def groups_cover_all(self) -> bool:
        """Tell whether every column is in a group. Any other keeps the explained row's value."""
        return sum(map(len, self.columns)) == self.table.n_columns

    def observe(
        self,
        table: Table,
        work: Callable[[Observation], Outcome],
        *,
        n_predictions: float,
        algorithm: str,
    ) -> tuple[Observation, Outcome]:
        """Do some work with the outputs on a ``table`` that starts with ours."""

        def sized_work(observation: Observation) -> Outcome:
            n_outputs = observation.outputs.shape[1]
            check_size("the number of rows in X", len(self.rows), len(self.groups), n_outputs)
            return work(observation)

        with self._blaming_the_background():
            return observe(
                self.model,
                table,
                self.method,
                sized_work,
                n_predictions=n_predictions,
                algorithm=algorithm,
            )

    @contextmanager
    def _blaming_the_background(self) -> Iterator[None]:
        """Name the background if it is what the model refuses. The model calls any input "X"."""
        try:
            yield
        except Exception:
            error = self._refusal_of(self.table.rows(self.background))
            if error is None or self._refusal_of(self.given.rows()) is not None:
                raise
            raise ValueError(
                "The model takes the rows to explain, but refuses those of background. Check its "
                f"dtypes, levels and missing values. The model said: {error}"
            ) from error

    def _refusal_of(self, X: Any) -> Exception | None:
        try:
            self.model.call(self.method, X)
        except Exception as error:
            return error
        return None

    def result(
        self,
        observation: Observation,
        values: Array,
        base_values: Array,
        *,
        quantity: str,
        **fields: Any,
    ) -> Attribution:
        """Both arrays have a last axis for all the outputs. ``fields`` go to ``Attribution``."""
        observation.warn_of_doubts(values)
        values += 0.0  # turns -0.0 into 0.0
        lone_columns = [group[0] if len(group) == 1 else None for group in self.columns]
        table = self.table
        return Attribution(
            list(self.groups),
            np.ascontiguousarray(observation.response.pick(values)),
            observation.response.pick(base_values) + 0.0,
            algorithm=observation.algorithm.name,
            notes=observation.notes,
            _groups={name: columns.tolist() for name, columns in self.groups.items()},
            _inputs=[
                None if j is None else shown_values(table, j, self.rows) for j in lone_columns
            ],
            _levels=[None if j is None else table.levels(j) for j in lone_columns],
            _quantity=quantity,
            _response=observation.response.title,
            _outputs=observation.response.names,
            **fields,
        )


def _with_background(table: Table, background: Table) -> Table:
    if not background.n_rows:
        raise ValueError("background is empty. Pass some rows, or None for 100 rows of X.")
    if table.n_columns != background.n_columns or table.names != background.names:
        raise ValueError(
            f"background must have the columns of X, in the same order. X has {table.n_columns} "
            f"({listing(table.names)}), but background has {background.n_columns} "
            f"({listing(background.names)}). For one row, keep two dimensions, as in X[:1]."
        )
    if _form(table) != _form(background):
        raise TypeError(
            f"background must have the form of X, which is a {type(table.native).__name__}; got "
            f"a {type(background.native).__name__}. Convert one of them."
        )
    try:
        return table.append(background)
    except Exception as error:  # each library has its own error for dtypes that do not match
        raise TypeError(f"background must have the dtypes of X: {error}") from error


def _form(table: Table) -> tuple[Any, ...]:
    """Return what two tables must share to be joined: container, library and inner axes."""
    library = type(table.native).__module__.partition(".")[0]
    return type(table), library, getattr(table.native, "shape", ())[1:-1]
