"""The stored form of a result, which is plain data, and how to read the older forms."""

from typing import Any

from permimp._results.records import Errors, Meaning, RowDetails

# Versions 0.1 and 0.2 stored these as attributes of the result itself.
_OLD_MEANING = {
    "_column": "column",
    "_metric_title": "metric_title",
    "_is_loss": "is_loss",
    "_best": "best",
    "_outputs": "outputs",
}
_OLD_ERRORS = {
    "_dof": "dof",
    "_skew": "skew",
    "_batches": "batches",
    "_no_inference": "missing_because",
    "_takes_mirror": "takes_mirror",
}


def to_stored(attributes: dict[str, Any]) -> dict[str, Any]:
    """Turn the records into dicts, so that a pickle names no private class."""
    meaning = dict(vars(attributes["_meaning"]))
    if meaning["row_details"] is not None:
        meaning["row_details"] = meaning["row_details"]._asdict()
    return attributes | {"_meaning": meaning, "_errors": dict(vars(attributes["_errors"]))}


def from_stored(stored: dict[str, Any]) -> dict[str, Any]:
    """Return the attributes. Those that the pickle's version lacked keep their defaults."""
    stored = dict(stored) if "_meaning" in stored else _from_flat(stored)
    meaning = dict(stored["_meaning"])
    if meaning.get("row_details") is not None:
        meaning["row_details"] = RowDetails(**meaning["row_details"])
    return stored | {"_meaning": Meaning(**meaning), "_errors": Errors(**stored["_errors"])}


def _from_flat(old: dict[str, Any]) -> dict[str, Any]:
    stored = {name: value for name, value in old.items() if not name.startswith("_")}
    meaning = {new: old[name] for name, new in _OLD_MEANING.items() if name in old}
    errors = {new: old[name] for name, new in _OLD_ERRORS.items() if name in old}
    errors["standard_error"] = old.get("standard_error")

    # Those versions had one wording for a score and a loss, and changed it when they showed it.
    quantity = old.get("_quantity", "drop in {}").replace("{}", "{metric}")
    meaning["quantity"] = quantity.replace("drop in", "{drop} in").replace("gain in", "{gain} in")
    by_row = old.get("_rows")
    if by_row is not None:
        meaning["row_details"] = {name: by_row[name] for name in RowDetails._fields}
        if stored.get("rows") is None:  # version 0.1 kept the positions here
            stored["rows"] = by_row["positions"]
    return stored | {"_meaning": meaning, "_errors": errors}
