"""Outside `inputs/`, code asks an input's settings or recipe, and does not look at which kind it is."""

import ast
from pathlib import Path

import pytest

import raypath
from raypath.study.input_choice import built_in_inputs

PACKAGE = Path(raypath.__file__).parent
KINDS = built_in_inputs()
CLASSES = {settings.__name__ for settings in KINDS.values()} | {"TableListing"}
CLASSES |= {settings.recipe_class.partition(":")[2] for settings in KINDS.values()}
KEYS = {key for settings in KINDS.values() for key in settings.model_fields}
# Migration is about stored data. A cohort's folders are sorted by kind of file before there is any input.
EXEMPT = ("inputs/", "models/saving/migration.py", "cohorts/", "commands/cohort.py")


def words_in(*nodes):
    """The names, attributes and texts within some expressions."""
    parts = (part for node in nodes for part in ast.walk(node))
    return {getattr(part, field) for part in parts for field in ("id", "attr", "value") if hasattr(part, field)}


def is_branch(node):
    match node:
        case ast.Compare():
            return bool(words_in(node) & {"kind", "kinds"} and words_in(node) & KINDS.keys())
        case ast.Match():
            patterns = words_in(*(case.pattern for case in node.cases))
            return bool(patterns & CLASSES or ("kind" in words_in(node.subject) and patterns & KINDS.keys()))
        case ast.Call(func=ast.Name(id="isinstance" | "issubclass")):
            return bool(words_in(node.args[1]) & CLASSES)
        case ast.Call(func=ast.Name(id="getattr" | "hasattr")):
            return bool(words_in(node.args[1]) & KEYS)
    return False


def branches_in(code):
    return [node.lineno for node in ast.walk(ast.parse(code)) if is_branch(node)]


@pytest.mark.parametrize(
    "code",
    [
        'settings.kind == "report"',
        'recipe["settings"]["kind"] in ("slide", "features")',
        "isinstance(settings, ScansInput | CellsInput)",
        'getattr(settings, "mask_column", None)',
        "match settings:\n    case SlideInput(): pass",
        'match kind:\n    case "table": pass',
    ],
)
def test_each_way_to_branch_is_found(code):
    assert branches_in(code) == [1]


def test_there_is_no_such_branch():
    modules = {path.relative_to(PACKAGE).as_posix(): path for path in PACKAGE.rglob("*.py")}
    found = {name: branches_in(path.read_text()) for name, path in modules.items() if not name.startswith(EXEMPT)}
    assert {name: lines for name, lines in found.items() if lines} == {}
