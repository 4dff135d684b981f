"""Imports point one way between the packages, also those inside functions."""

import ast
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "qat_plugin"
# From the bottom up. A module may import from its own row and from those before it.
ROWS = [
    "errors recursion versioning tables distribute",
    "numerics",
    "ir",
    "frontend",
    "planning",
    "lowering",
    "layers",
    "guard",
    "training",
    "compiling",
    "files",
    "exporting",
    "analysis",
    "data",
    "cli callbacks __init__",
]
RANKS = {name: rank for rank, row in enumerate(ROWS) for name in row.split()}
# `quantize` takes live Keras 2 and tfmot models, while opening a tfmot file calls `quantize`.
EXCEPTIONS = {("compiling.quantizing", "files.keras2.conversion"), ("compiling.quantizing", "files.tfmot.transfer")}


def imported_by(path):
    """Our modules, by their names inside the package."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
        if isinstance(node, ast.Import | ast.ImportFrom):
            for name in [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]:
                root, _, inner = name.partition(".")
                if root == "qat_plugin":
                    yield inner or "__init__"


def rank(module):
    return RANKS[module.partition(".")[0]]


def test_no_package_imports_from_one_above_it():
    modules = {".".join(path.relative_to(PACKAGE).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}
    imports = {(name, other) for name, path in modules.items() for other in imported_by(path)}
    assert {(name, other) for name, other in imports if rank(other) > rank(name)} == EXCEPTIONS
