"""Each folder is one stage of the flow, and imports only from those below it."""

import re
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


@pytest.mark.parametrize("stage", STAGES)
def test_imports_point_downwards(stage):
    files = list((ROOT / stage).rglob("*.py"))
    assert len(files) > 1
    for file in files:
        imported = re.findall(r"^ *from permimp\.(\w+)", file.read_text(encoding="utf-8"), re.M)
        assert set(imported) <= set(STAGES[STAGES.index(stage) :]), file.name


def test_no_module_lies_loose():
    assert {file.stem for file in ROOT.glob("*.py")} == {"__init__", "_grouping"}
