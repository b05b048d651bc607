"""What the explanations of single rows share: the background, the outputs and the result."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from permimp._algorithms import OutputRequest
from permimp._data import Dataset, Groups, Table, as_table, resolve_groups
from permimp._data.groups import check_disjoint
from permimp._engine.job import Job
from permimp._engine.last_word import check_shuffled_outputs
from permimp._engine.loop import run_job
from permimp._engine.reporting import NOISE, notes_of
from permimp._engine.setup import Setup
from permimp._models.model import Model, as_model
from permimp._models.responses import RESPONSE_METHODS, Response, find_method
from permimp._results.attribution import Attribution
from permimp._scoring.tallies.base import Tally, TallySpec
from permimp._scoring.tallies.outputs import Watched
from permimp._utils.arrays import Array, Outputs
from permimp._utils.checks import check_choice, check_size, figure
from permimp._utils.errors import listing, warn
from permimp._utils.workers import Workers
from permimp.samplers._draws import Listed

_BACKGROUND_ROWS = 100
_MOST_PREDICTIONS = 10**9
_RAW_SCORE_FIRST = ("margin", "decision_function", "predict_proba", "predict")


@dataclass(frozen=True)
class ExplainedRows:
    """The caller's arguments, checked. ``table`` starts with X, and holds the background too."""

    model: Model
    method: str
    table: Table
    n_rows: int
    background: Array  # positions in the table
    groups: Groups
    notes: list[str]

    @classmethod
    def check(
        cls,
        estimator: Any,
        X: Any,
        background: Any,
        response_method: str,
        feature_groups: Any,
        feature_names: Any,
        rng: np.random.RandomState,
    ) -> Self:
        check_choice("response_method", response_method, RESPONSE_METHODS)
        if not as_table(X).n_rows:
            raise ValueError("X has no rows to explain.")
        data = Dataset.check(X, feature_names=feature_names, is_batch=True)
        table, n_rows, notes = data.table, data.table.n_rows, []
        if background is not None:
            table = _with_background(table, as_table(background))
            donors = np.arange(n_rows, table.n_rows)
        elif n_rows == 1:
            raise ValueError(
                "X has one row, so it cannot be its own background. Pass background, such as "
                "100 of the training rows."
            )
        else:
            donors = np.sort(rng.permutation(n_rows)[:_BACKGROUND_ROWS])
            notes.append(f"No background was given, so it is {len(donors)} rows of X.")
        groups = resolve_groups(feature_groups, table, data.names)
        check_disjoint(groups, data.names)
        check_size("the number of rows in X", n_rows, len(groups))
        model = as_model(estimator, table)
        method = find_method(model, response_method, _RAW_SCORE_FIRST)
        return cls(model, method, table, n_rows, donors, groups, notes)


def _with_background(table: Table, background: Table) -> Table:
    forms = [
        (type(t), type(t.native).__module__.partition(".")[0], getattr(t.native, "shape", ())[1:-1])
        for t in (table, background)
    ]
    if not background.n_rows:
        raise ValueError("background is empty. Pass some rows, or None for 100 rows of X.")
    if table.n_columns != background.n_columns or table.names != background.names:
        raise ValueError(
            f"background must have the columns of X, in the same order. X has {table.n_columns} "
            f"({listing(table.names)}), but background has {background.n_columns} "
            f"({listing(background.names)}). To explain one row, keep two dimensions, as in X[:1]."
        )
    if forms[0] != forms[1]:
        raise TypeError(
            f"background must have the form of X, which is a {type(table.native).__name__}; got "
            f"a {type(background.native).__name__}. Convert one of them."
        )
    return table.append(background)


def check_predictions(count: int, cure: str) -> None:
    if count > _MOST_PREDICTIONS:
        raise ValueError(
            f"This would take {figure(count)} predictions, and the limit is "
            f"{_MOST_PREDICTIONS:,}. {cure}"
        )


class Explanation(Setup):
    """Explained rows with an algorithm chosen for ``table``, which starts with them."""

    def __init__(
        self, explained: ExplainedRows, table: Table, n_predictions: float, algorithm: str = "auto"
    ) -> None:
        self.explained = explained
        request = OutputRequest(
            explained.model, table, [explained.method], n_predictions=n_predictions
        )
        super().__init__(request, algorithm)

    def _prepare(self, own: Outputs | None) -> None:
        if self.algorithm.mismatch == "mixing":
            raise ValueError(
                "One row cannot be explained on its own, since this model's output for a row "
                "depends on the other rows. Use permutation_importance."
            )
        outputs = self.algorithm.unshuffled[self.explained.method]
        self.response = Response.of(self.explained.model, self.explained.method, outputs)
        self.outputs = outputs.reshape(len(outputs), -1).astype(float)

    def changes(
        self,
        tally: type[Tally],
        groups: Sequence[Array],
        rows: Array,
        donors: Array,
        workers: Workers,
    ) -> Array:
        """Return the tally of how the outputs move when each row meets each donor."""
        method = self.explained.method
        watched = Watched(method, self.algorithm.unshuffled[method][rows])
        everywhere = np.broadcast_to(donors.astype(np.int32)[:, None], (1, len(donors), len(rows)))
        job = Job(
            algorithm=self.algorithm,
            tallies=[TallySpec(tally, watched)],
            groups=groups,
            draws=Listed(everywhere),
            rows=rows,
        )
        return run_job(job, workers)[0]

    def check_top_group(self, values: Array) -> None:
        """Really shuffle the group with the largest values (rows × groups × outputs)."""
        top = np.nan_to_num(np.abs(values)).mean(axis=(0, 2)).argmax()
        check_shuffled_outputs(self.algorithm, list(self.explained.groups.values())[top])

    def result(
        self, values: Array, base_values: Array, quantity: str, notes: list[str], **fields: Any
    ) -> Attribution:
        """Both arrays have a last axis for all the outputs."""
        table, n_rows, groups = self.explained.table, self.explained.n_rows, self.explained.groups
        if self.algorithm.mismatch:
            warn(NOISE)
        if not np.isfinite(values).all():
            warn("The model gave outputs that are not finite, so some values are not either.")
        return Attribution(
            list(groups),
            self.response.pick(values) + 0.0,
            self.response.pick(base_values) + 0.0,
            algorithm=self.algorithm.name,
            notes=[*self.explained.notes, *notes, *notes_of(self.algorithm)],
            _groups={name: columns.tolist() for name, columns in groups.items()},
            _inputs=[
                table.labelled_column(c[0], n_rows) if len(c) == 1 else None
                for c in groups.values()
            ],
            _quantity=quantity,
            _response=self.response.title,
            _outputs=self.response.names,
            **fields,
        )
