"""Imports point one way."""

import ast
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "langdims_jax"
LEVELS = [
    {"errors"},
    {"store"},
    {"data"},
    {"models"},
    {"metrics", "runtime"},
    {"steering", "typology", "finetune"},
    {"report"},
    {"cli"},
    {"__init__", "__main__"},
]


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom | ast.Import):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = (f"{prefix}{alias.name}".split(".") for alias in node.names)
            yield from (name[1] for name in names if name[0] == "langdims_jax" and name[1:])


def test_a_part_imports_only_itself_and_those_below():
    level = {part: number for number, parts in enumerate(LEVELS) for part in parts}
    upward = [
        (str(path), part)
        for path in PACKAGE.rglob("*.py")
        for own in [Path(path.relative_to(PACKAGE).parts[0]).stem]
        for part in imported_parts(path)
        if part != own and level[part] >= level[own]
    ]
    assert not upward
