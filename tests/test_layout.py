"""The package's shape. The order of its imports is import-linter's contract in pyproject.toml."""

import ast
import collections
from pathlib import Path

import langdims_jax as ld
from langdims_jax.steering.methods import method_names

PACKAGE = Path(ld.__file__).parent
TREES = {path: ast.parse(path.read_bytes()) for path in PACKAGE.rglob("*.py")}


def test_no_folder_but_cli_has_over_13_modules():
    sizes = collections.Counter(path.parent for path in TREES if path.parent.name != "cli")
    assert max(sizes.values()) <= 13, sizes.most_common(1)


def test_no_two_public_classes_share_a_name():
    nodes = (node for tree in TREES.values() for node in tree.body)
    names = collections.Counter(x.name for x in nodes if isinstance(x, ast.ClassDef))
    assert not [name for name, count in names.items() if count > 1 and name[0] != "_"]


def test_only_the_methods_compare_a_methods_name():
    names = set(method_names())
    found = [
        f"{path}:{node.lineno}"
        for path, tree in TREES.items()
        for node in ast.walk(tree)
        if path.parent.name != "methods" and isinstance(node, ast.Compare | ast.MatchValue)
        if "method" in ast.unparse(node) or isinstance(node, ast.MatchValue)
        if any(isinstance(x, ast.Constant) and x.value in names for x in ast.walk(node))
    ]
    assert not found


def test_every_public_name_loads():
    assert len(ld.__all__) > 50 and all(getattr(ld, name) for name in ld.__all__)
