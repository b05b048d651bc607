"""The evidence of the selectors, as charts."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from permimp._results.charts import canvas
from permimp._results.importance import ImportanceResult
from permimp._results.text import number_style, printable
from permimp._utils.arrays import Array

_MOST_BARS = 40
_USUAL_BARS = 20  # a small selection is filled up to this with dropped groups
_LEAST_DROPPED = 8
_LAST_KEPT = 4  # the last of the kept groups, which show where the cut falls
_ROW_INCHES = 0.26
_COLOURS = ("C0", "C1", "C2", "C4", "C9", "C8", "C6", "C5", "C3")  # grey is for dropped groups
_SKIPPED = -1  # stands for the row that marks the kept groups which are not drawn
_LINES = "lines: 95% interval"

_NEGATED = ", negated"  # ends the name of a score that is a loss. The loss itself is drawn
_CURVE_INCHES = (6.4, 4)
_MOST_ON_LINEAR_AXIS = 30
_MOST_WITH_FINE_TICKS = 5000


def draw_kept(result: ImportanceResult, kept_names: Collection[str], ax: Any) -> Any:
    """Draw the kept groups of one result, and below them the dropped ones that came closest."""
    bounds = None if result.standard_error is None else result.confidence_interval()
    kept_in = dict.fromkeys(kept_names, 0)
    remark = "" if bounds is None else _LINES
    return _draw_bars(result, result.importances_mean, bounds, kept_in, "Kept", remark, ax)


def draw_rounds(
    first: ImportanceResult,
    means: Array,
    bounds: Array | None,
    confirmed: Mapping[str, int],
    ax: Any,
) -> Any:
    """Draw the same, with a colour for each round. Values are those of the deciding rounds."""
    remark = "in the deciding round" + ("" if bounds is None else f"; {_LINES}")
    return _draw_bars(first, means, bounds, confirmed, "Kept in round {}", remark, ax)


def _draw_bars(
    result: ImportanceResult,
    means: Array,
    bounds: Array | None,
    round_of_kept: Mapping[str, int],
    kept_label: str,
    remark: str,
    ax: Any,
) -> Any:
    """``result`` gives the names and the label of the axis. ``kept_label`` may show the round."""
    names = result.names
    never = max(round_of_kept.values(), default=0) + 1  # the round of a dropped group sorts last
    kept_in = np.array([round_of_kept.get(name, never) for name in names])
    kept, dropped = np.split(np.lexsort([-means, kept_in]), [len(round_of_kept)])
    means = canvas.finite(means)
    has_lines = bounds is not None
    ends = np.column_stack([means, means]) if bounds is None else bounds

    rows = _choose_rows(kept, dropped)
    places = np.flatnonzero(rows != _SKIPPED)
    shown = rows[places]
    labels = ["⋮" if group == _SKIPPED else names[group] for group in rows]
    ax, n_rows = canvas.named_rows(labels, None, ax, _ROW_INCHES)
    for number in np.unique(kept_in[shown]):
        in_round = kept_in[shown] == number
        groups = shown[in_round]
        ax.barh(
            places[in_round],
            means[groups],
            height=0.7,
            xerr=np.abs(canvas.finite(ends[groups]).T - means[groups]) if has_lines else None,
            error_kw={"ecolor": canvas.ink(ax), "elinewidth": 1},
            color=canvas.GREY if number == never else _COLOURS[number % len(_COLOURS)],
            label="Dropped" if number == never else kept_label.format(number),
        )
    texts = canvas.value_texts(means[shown], ends[shown], number_style(means[shown], 3))
    right_ends = np.fmax(canvas.finite(ends[shown, 1]), means[shown])
    canvas.write_values(ax, texts, np.fmax(right_ends, 0), places)
    for place in np.flatnonzero(rows == _SKIPPED).tolist():
        _mark_skipped(ax, place, n_hidden=len(np.setdiff1d(kept, shown)))

    ax.legend(loc="upper left", bbox_to_anchor=(1.01, 1), frameon=False)
    title = f"{len(kept):,} of {len(names):,} kept"
    if len(shown) < len(names):
        title += f"; {len(names) - len(shown):,} not shown"
    canvas.subtitle(ax, title, "right")
    return canvas.finish_rows(ax, result._label, remark, n_rows)


def _choose_rows(kept: Array, dropped: Array) -> Array:
    """Return the group in each row. If too many are kept, one row replaces those in the middle."""
    dropped = dropped[: max(_LEAST_DROPPED, _USUAL_BARS - len(kept))]
    room = _MOST_BARS - len(dropped)
    if len(kept) <= room:
        return np.concatenate([kept, dropped])
    first = kept[: room - _LAST_KEPT]
    last = kept[-_LAST_KEPT:]
    return np.concatenate([first, [_SKIPPED], last, dropped])


def _mark_skipped(ax: Any, place: int, n_hidden: int) -> None:
    ax.axhspan(place - 0.4, place + 0.4, color=canvas.GREY, alpha=0.2, linewidth=0)
    ax.text(
        0.5,
        place,
        f"{n_hidden:,} more kept",
        transform=ax.get_yaxis_transform(),
        color=canvas.ink(ax),
        horizontalalignment="center",
        verticalalignment="center",
        style="italic",
    )


def draw_curve(
    cv_results: Mapping[str, Array], chosen: int, scoring: str, n_columns: int, ax: Any
) -> Any:
    """Draw the held-out score against the number of groups, and mark the chosen number."""
    sizes = cv_results["n_features"]
    metric = scoring.removesuffix(_NEGATED)
    means = cv_results["mean_test_score"] * (1 if metric == scoring else -1)
    stds = cv_results["std_test_score"]
    ax = canvas.new_axes(ax, _CURVE_INCHES)
    ax.plot(sizes, means, marker="o", markersize=3, color="C0", label="Mean over folds")
    band = {"color": "C0", "alpha": 0.2, "linewidth": 0, "label": "±1 standard deviation"}
    ax.fill_between(sizes, means - stds, means + stds, **band)
    ax.axvline(chosen, color="C3", linestyle="--", linewidth=1, label=f"Chosen: {chosen}")
    _mark_sizes(ax, largest=sizes[-1])
    ax.set_xlabel("Number of features" if sizes[-1] == n_columns else "Number of feature groups")
    ax.set_ylabel(f"Held-out {printable(metric)}", **canvas.PLAIN)
    ax.legend(framealpha=1, edgecolor="none")
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def _mark_sizes(ax: Any, largest: int) -> None:
    """Put whole numbers on the x axis, on a log scale if there are many."""
    if largest <= _MOST_ON_LINEAR_AXIS:
        ax.locator_params(axis="x", integer=True, min_n_ticks=1)
        return
    ax.set_xscale("log")
    powers_of_ten = 10 ** np.arange(len(str(largest)))
    multiples = [1, 2, 5] if largest < _MOST_WITH_FINE_TICKS else [1]
    ticks = np.outer(powers_of_ten, multiples).ravel()
    ticks = ticks[ticks <= largest]
    ax.set_xticks(ticks, [f"{tick:,}" for tick in ticks])
