"""Each folder is one stage of the flow, and imports only from those below it."""

import ast
from importlib.util import resolve_name
from pathlib import Path

import pytest

import permimp

STAGES = [
    "_estimators",
    "_methods",
    "_refitting",
    "_engine",
    "_results",
    "_scoring",
    "_algorithms",
    "samplers",
    "_inference",
    "_models",
    "_data",
    "_utils",
]
ROOT = Path(permimp.__file__).parent


def imported_stages(source, package):
    """Return the folders that a file imports from, in any form. The package itself is ""."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            names += [f"{module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Constant) and str(node.value).startswith("permimp._"):
            names.append(node.value)  # for import_module
    parts = [[*name.split("."), ""] for name in names]
    return {stage for root, stage, *_ in parts if root == "permimp"}


@pytest.mark.parametrize(
    "line",
    [
        "from permimp._engine.loop import run_job",
        "from permimp import _engine",
        "import permimp._engine.loop as loop",
        "from .._engine import loop",
        "from .. import _engine",
        "def late():\n    import_module('permimp._engine.loop')",
    ],
)
def test_every_form_of_import_is_seen(line):
    assert imported_stages(line, "permimp._data") == {"_engine"}


@pytest.mark.parametrize("stage", STAGES)
def test_imports_point_downwards(stage):
    files = list((ROOT / stage).rglob("*.py"))
    assert len(files) > 1
    for file in files:
        package = ".".join(file.parent.relative_to(ROOT.parent).parts)
        imported = imported_stages(file.read_text(encoding="utf-8"), package)
        assert imported <= set(STAGES[STAGES.index(stage) :]), file.name


def test_no_module_lies_loose():
    assert {file.stem for file in ROOT.glob("*.py")} == {"__init__", "_grouping"}
