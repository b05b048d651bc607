"""Several results side by side: the range of each group, and the difference between two."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy import stats

from permimp._inference.standard_errors import difference_error
from permimp._results.charts.comparison import draw_ranges, draw_side_by_side
from permimp._results.export import Destination, as_page, as_records
from permimp._results.importance import ImportanceResult
from permimp._results.noise import above_noise
from permimp._results.records import Errors, Meaning
from permimp._results.tables import MOST_ROWS, WrittenTable, as_frame, as_html, as_text
from permimp._results.text import counted, number_style, shorten
from permimp._utils.arrays import Array
from permimp._utils.checks import check_choice
from permimp._utils.errors import listing

_CLEAR = 4  # standard errors above 0
_SHARE_IF_CLEAR = 0.85  # tuned by simulation, with 5 folds
_LONGEST_TITLE = 40  # letters of a result's name, in the heading of a difference
_ABOUT_SEARCH = (
    "These candidates of a search were fitted on the same folds. A feature's importance is how "
    "much worse the held-out rows score when it is shuffled."
)
_SHARED_ROWS = (
    "The two results come from separate calls and may share rows, so their errors can neither be "
    "paired nor added. For paired errors, make both models candidates of one search, as in "
    "GridSearchCV(Pipeline([('model', a)]), {'model': [a, b]}), and call difference on what "
    "search_importance returns."
)


class Comparison(Mapping[Any, ImportanceResult]):
    """A read-only mapping from a name to an ``ImportanceResult``, which prints as its summary.

    ``compare`` and ``search_importance`` return it. After a search the best candidate comes first.
    Groups are matched by name, and one that a result lacks counts as missing, not as 0.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.linear_model import Ridge
    >>> from permimp import compare, segment_importance
    >>> X, y = load_diabetes(return_X_y=True, as_frame=True, scaled=False)
    >>> model = Ridge().fit(X[:200], y[:200])
    >>> by_sex = compare(segment_importance(model, X[200:], y[200:], "sex", random_state=0))
    >>> list(by_sex)
    [1.0, 2.0]
    >>> by_sex.summary()["feature"][0]
    's5'
    """

    def __init__(self, results: Any, *, _of_search: bool = False) -> None:
        # These fields are what a pickle holds.
        self._results = _by_name(results)
        self._of_search = _of_search  # the first is the best, and all have the same rows and donors

    def __getitem__(self, name: Any) -> ImportanceResult:
        if name not in self._results:
            raise KeyError(f"There is no result named {name!r}. There are {listing(list(self))}.")
        return self._results[name]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._results)

    def __len__(self) -> int:
        return len(self._results)

    def summary(self, library: str = "pandas") -> Any:
        """Return a table with one row for each group, ranked by its highest importance.

        Its columns are ``feature``, the ``lowest`` and ``highest`` importance in any result,
        ``best_rank`` and ``worst_rank`` (1 is the top), and ``relied_on_by``. That is the share of
        the results in which the group is above the noise, by the rule of ``threshold="auto"`` in
        ``PermutationImportance``. If the results are in different units, ``lowest`` and
        ``highest`` are NaN, and the rows are in the order of their ranks.

        Parameters
        ----------
        library : {"pandas", "polars"}
        """
        return as_frame(_Ranges.of(self).columns(), library)

    def to_frame(self, library: str = "pandas") -> Any:
        """Return a table with one row for each result and group.

        Its columns are ``result``, and those of ``ImportanceResult.to_frame``.

        Parameters
        ----------
        library : {"pandas", "polars"}
        """
        names: list[Any] = list(self)
        if {type(name) for name in names} not in ({int}, {float}, {bool}):
            names = [_title(name) for name in names]
        columns: dict[str, list[Any]] = {"result": []}
        for name, result in zip(names, self.values(), strict=True):
            columns["result"] += [name] * len(result.names)
            for heading, values in result._ranking().columns().items():
                columns.setdefault(heading, []).extend(values)
        return as_frame(columns, library)

    def difference(self, a: Any, b: Any) -> ImportanceResult:
        """Return result ``a`` less result ``b``, for each group that both have.

        The errors are paired for two candidates of ``search_importance``. They add for results on
        different rows, such as two months, segments or folds. Results from separate calls on the
        same rows have none. A small p-value says that the group matters more in ``a``. Its
        table and chart begin with the largest differences, of either sign.

        Parameters
        ----------
        a, b : names
            Two of the keys.
        """
        first = self[a]
        second = self[b]
        if first._label != second._label:
            raise ValueError(
                f'A difference needs one unit, but {a!r} is "{first._label}" and {b!r} is '
                f'"{second._label}". Compare their ranks with summary().'
            )
        place_in_second = {name: k for k, name in enumerate(second.names)}
        in_first = [k for k, name in enumerate(first.names) if name in place_in_second]
        names = [first.names[k] for k in in_first]
        if not names:
            raise ValueError(f"{a!r} and {b!r} have no group of the same name.")
        in_second = [place_in_second[name] for name in names]

        errors = self._errors_of_difference(a, in_first, b, in_second)
        means = first.importances_mean[in_first] - second.importances_mean[in_second]
        titles = [shorten(_title(name), _LONGEST_TITLE) for name in (a, b)]
        titles = [f"({title})" if " " in title else title for title in titles]
        quantity = f"{first._label}: {titles[0]} less {titles[1]}"
        template = quantity.replace("{", "{{").replace("}", "}}")
        return ImportanceResult(
            names,
            {name: list(first.groups[name]) for name in names},
            means[:, None],
            baseline=np.nan,
            scoring=first.scoring,
            algorithm=", ".join(dict.fromkeys([first.algorithm, second.algorithm])),
            notes=list(dict.fromkeys(first.notes + second.notes)),
            standard_error=errors.standard_error,
            _meaning=Meaning(quantity=template, column="difference"),
            _errors=errors,
        )

    def _errors_of_difference(
        self, a: Any, in_first: list[int], b: Any, in_second: list[int]
    ) -> Errors:
        for name in (a, b):
            if self[name].standard_error is None:
                reason = self[name]._errors.missing_because
                return Errors(missing_because=f"The result {name!r} has none. {reason}")
        first = _errors_of_groups(self[a], in_first)
        second = _errors_of_groups(self[b], in_second)
        if self._of_search:
            shares = _needed_shares(self[a], self[b])[in_first]
            return _paired_errors(first, second, shares)
        if _have_different_rows(self[a], self[b]):
            return _added_errors(first, second)
        return Errors(missing_because=_SHARED_ROWS)

    def plot(self, kind: str = "bar", *, top: int | None = 30, ax: Any = None) -> Any:
        """Draw the results together, and return the matplotlib axes. See ``plot_comparison``."""
        check_choice("kind", kind, ("bar", "line", "heatmap", "range"))
        if kind != "range":
            rankings = {name: result._ranking() for name, result in self.items()}
            return draw_side_by_side(rankings, kind, top, ax)
        ranges = _Ranges.of(self)
        values = ranges.ranks if ranges.label is None else ranges.means
        return draw_ranges(values, ranges.names, ranges.label, best=self._best, top=top, ax=ax)

    def to_dict(self) -> dict[str, Any]:
        """Return plain data, for JSON or an experiment tracker.

        The keys are ``quantity`` (None if the units differ), ``best`` (None unless it is from a
        search), ``summary`` (a list of its rows) and ``results``. The last is a list that has each
        result's ``to_dict``, with its ``name`` as text.
        """
        ranges = _Ranges.of(self)
        return {
            "quantity": ranges.label,
            "best": self._best,
            "summary": as_records(ranges.columns()),
            "results": [{"name": _title(name)} | result.to_dict() for name, result in self.items()],
        }

    def to_html(self, path: Destination = None) -> str | None:
        """Make one page with the chart of ranges, the summary, the notes and what was measured.

        The page needs no network and no other file. Without matplotlib it has no chart.

        Parameters
        ----------
        path : str or path, optional
            Write the page to this file. By default it is returned as a string.
        """
        table = self._written(most=None)
        about = [("", [_ABOUT_SEARCH])] if self._of_search else []
        for name, result in self.items():
            title = _title(name) + (" (the best)" if name is self._best else "")
            own_notes = [f"Note: {note}" for note in result.notes if note not in table.notes]
            about.append((title, result._about() + own_notes))
        return as_page(table, lambda ax: self.plot("range", ax=ax), about, path)

    @property
    def _best(self) -> str | None:
        return next(iter(self)) if self._of_search else None

    def _written(self, most: int | None = MOST_ROWS) -> WrittenTable:
        ranges = _Ranges.of(self)
        columns = {heading: values[:most] for heading, values in ranges.columns().items()}
        names = columns.pop("feature")
        styles = {"best_rank": ".0f", "worst_rank": ".0f", "relied_on_by": ".0%"}
        bars = None
        if ranges.label is not None:
            bars = np.column_stack([columns["lowest"], columns["highest"]])
            styles = dict.fromkeys(["lowest", "highest"], number_style(bars, digits=4)) | styles

        count = counted(len(self), "candidate" if self._of_search else "result")
        heading = f"{ranges.label}, range over {count}"
        if ranges.label is None:
            heading = f"Ranks in {count}, whose units differ"
        first, *others = self.values()
        return WrittenTable(
            heading=heading,
            names=names,
            n_hidden=len(ranges.names) - len(names),
            all_in="summary()",
            entries={
                column: [format(value, style) for value in columns[column]]
                for column, style in styles.items()
            },
            bars=bars,
            lines=None,
            footnotes=[
                "relied_on_by is the share of them in which the feature is above the noise."
            ],
            notes=[note for note in first.notes if all(note in other.notes for other in others)],
        )

    def __repr__(self) -> str:
        return as_text(self._written())

    def _repr_html_(self) -> str:
        return as_html(self._written())


Comparison.__module__ = "permimp"


def compare(results: Any) -> Comparison:
    """Put results side by side: those of several models, periods, segments, metrics or methods.

    Parameters
    ----------
    results : dict or list
        From a name to an ``ImportanceResult``, such as what ``segment_importance`` returns. The
        results in a list, such as ``result.folds``, are named by their positions. A dict of dicts
        gives pairs as names.

    Returns
    -------
    Comparison

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.linear_model import Ridge
    >>> from permimp import compare, permutation_importance
    >>> X, y = load_diabetes(return_X_y=True, as_frame=True, scaled=False)
    >>> model = Ridge().fit(X[:150], y[:150])
    >>> early = permutation_importance(model, X[150:300], y[150:300], n_repeats="exact")
    >>> late = permutation_importance(model, X[300:], y[300:], n_repeats="exact")
    >>> change = compare({"early": early, "late": late}).difference("late", "early")
    >>> change.confidence_interval()[change.names.index("bmi")].round(2).tolist()
    [-0.12, 0.07]
    """
    return results if isinstance(results, Comparison) else Comparison(results)


def plot_comparison(
    results: Any, kind: str = "bar", *, top: int | None = 30, ax: Any = None
) -> Any:
    """Draw several results together, and return the matplotlib axes.

    If the metrics differ, each gets a panel with its own axis. The first is returned, and the
    others are in ``ax.figure.axes``.

    Parameters
    ----------
    results : dict, list or Comparison
        As for ``compare``. Groups are matched by name, and ranked by their largest importance.
    kind : {"bar", "line", "heatmap", "range"}
        Bars side by side; one line and band for each group, with the keys as the horizontal axis;
        a grid of results × groups; or each group's range, with a dot for each result and the best
        candidate of a search marked. If the metrics differ, the range is that of the ranks.
    top : int or None, default=30
        Draw only this many groups, and say how many are hidden.
    ax : matplotlib axes, optional

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.linear_model import Ridge
    >>> from permimp import PermutationImportance, plot_comparison
    >>> X, y = load_diabetes(return_X_y=True, as_frame=True, scaled=False)
    >>> result = PermutationImportance(Ridge(), random_state=0).fit(X, y).result_
    >>> ax = plot_comparison(result.folds, kind="range")
    >>> ax.get_title("left")
    'Range over 5 results'
    """
    return compare(results).plot(kind, top=top, ax=ax)


def _by_name(results: Any) -> dict[Any, ImportanceResult]:
    if isinstance(results, list | tuple):
        results = dict(enumerate(results))
    if not isinstance(results, Mapping):
        raise TypeError(
            'results must be a list of ImportanceResult, or a dict such as {"test": result}; '
            f"got {type(results).__name__}."
        )
    flat: dict[Any, Any] = {}
    for name, value in results.items():
        if isinstance(value, Mapping):
            flat |= {(name, inner): result for inner, result in value.items()}
        else:
            flat[name] = value
    if not flat:
        raise ValueError("results is empty, so there is nothing to compare.")
    for name, value in flat.items():
        if not isinstance(value, ImportanceResult):
            raise TypeError(
                f"The result {name!r} must be an ImportanceResult; got {type(value).__name__}."
            )
    return flat


@dataclass(frozen=True)
class _Ranges:
    """Each array is results × groups, with NaN where a result lacks the group."""

    label: str | None  # what the means are, unless their units differ
    names: list[str]  # from the top
    means: Array
    ranks: Array
    relied_on: Array  # 1 or 0

    @classmethod
    def of(cls, comparison: Comparison) -> Self:
        results = list(comparison.values())
        names = list(dict.fromkeys(name for result in results for name in result.names))
        place_of = {name: k for k, name in enumerate(names)}
        means, ranks, relied_on = np.full((3, len(results), len(names)), np.nan)
        for k, result in enumerate(results):
            places = [place_of[name] for name in result.names]
            means[k, places] = result.importances_mean
            ranks[k, places] = _ranks(result)
            relied_on[k, places] = above_noise(result)

        if len({result._label for result in results}) == 1:
            label = results[0]._label
            order = np.lexsort([-np.fmin.reduce(means), -np.fmax.reduce(means)])
        else:
            label = None
            means[:] = np.nan
            order = np.lexsort([np.nanmax(ranks, axis=0), np.nanmin(ranks, axis=0)])
        ranked = [names[k] for k in order]
        return cls(label, ranked, means[:, order], ranks[:, order], relied_on[:, order])

    def columns(self) -> dict[str, Any]:
        return {
            "feature": self.names,
            "lowest": np.fmin.reduce(self.means),
            "highest": np.fmax.reduce(self.means),
            "best_rank": np.nanmin(self.ranks, axis=0).astype(int),
            "worst_rank": np.nanmax(self.ranks, axis=0).astype(int),
            "relied_on_by": np.nanmean(self.relied_on, axis=0),
        }


def _ranks(result: ImportanceResult) -> Array:
    """Groups that tie share the better rank. One whose importance is undefined comes last."""
    if result.order is not None:
        return 1 + np.argsort(result._best_first())
    means = result.importances_mean
    return stats.rankdata(np.where(np.isnan(means), np.inf, -means), method="min")


def _title(name: Any) -> str:
    return ", ".join(map(str, name)) if isinstance(name, tuple) else str(name)


def _have_different_rows(first: ImportanceResult, second: ImportanceResult) -> bool:
    """Tell whether two results are from different tables, or from separate parts of one."""
    tables = {first._meaning.fingerprint, second._meaning.fingerprint}
    if len(tables) == 2 and "" not in tables:
        return True
    if first.rows is None or second.rows is None:
        return False
    return not np.isin(first.rows, second.rows).any()


def _errors_of_groups(result: ImportanceResult, groups: list[int]) -> Errors:
    return Errors.gather([result._errors] * len(groups), groups)


def _needed_shares(first: ImportanceResult, second: ImportanceResult) -> Array:
    """Return how much of the paired variance counts, for each group of two candidates.

    It allows for the training rows that folds share, which matters most to a group near 0.
    """
    is_clear = np.zeros(len(first.names), dtype=bool)
    for result in first, second:
        if len(result.folds) > 1 and result.standard_error is not None:
            is_clear |= result.importances_mean > _CLEAR * result.standard_error
    return np.where(is_clear, _SHARE_IF_CLEAR, 1)


def _paired_errors(first: Any, second: Any, shares: Array) -> Errors:
    batches = np.stack([first.batches, second.batches], axis=1)
    dofs = np.column_stack([first.dof, second.dof])
    error, dof, skew = np.transpose(list(map(difference_error, batches, dofs)))
    both = first.standard_error + second.standard_error  # either may be infinite, or withheld
    error = np.where(np.isfinite(both), error * np.sqrt(shares), both)
    return Errors(standard_error=error, dof=dof, skew=skew)


def _added_errors(first: Any, second: Any) -> Errors:
    """The variances add, and so do the third moments. The degrees of freedom are Welch's."""
    error = np.hypot(first.standard_error, second.standard_error)
    with np.errstate(invalid="ignore"):  # both errors are 0, or one is infinite
        share = np.nan_to_num(np.square(first.standard_error / error), nan=0.5)
    dof = 1 / (share**2 / first.dof + (1 - share) ** 2 / second.dof)
    first_skew, second_skew = (0 if part.skew is None else part.skew for part in (first, second))
    skew = share**1.5 * first_skew - (1 - share) ** 1.5 * second_skew
    return Errors(standard_error=error, dof=dof, skew=skew)
