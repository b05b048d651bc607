"""Whether a model's parameters pick columns by their position."""

import re
from typing import Any

import numpy as np

from permimp._utils.checks import is_integer

_PICKS_COLUMNS = re.compile(
    r"(transformers|kw_args|cols|columns|variables|interaction_\w+"
    r"|(cat|categorical|ignored|text)_features?)$"
)


def picks_by_position(estimator: Any, fit_params: dict[str, Any]) -> bool:
    """If so, removing a column would make it pick the wrong ones without any error."""
    return any(
        _PICKS_COLUMNS.search(name) and _holds_positions(value)
        for name, value in (estimator.get_params() | fit_params).items()
    )


def _holds_positions(value: Any) -> bool:
    if isinstance(value, dict):
        return _holds_positions(list(value.values()))
    if isinstance(value, slice):
        return _holds_positions([value.start, value.stop])
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "iu"
    if isinstance(value, list | tuple | set | range):
        return any(_holds_positions(item) for item in value)
    return is_integer(value)
