"""A name leads a reader to one place."""

import ast
from collections import defaultdict
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "distrl"


def test_no_two_classes_share_a_name():
    files = defaultdict(list)
    for path in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ClassDef):
                files[node.name.lstrip("_")].append(str(path.relative_to(PACKAGE)))
    assert files["Policy"] == [str(Path("agent/policy.py"))]
    assert {name: paths for name, paths in files.items() if len(paths) > 1} == {}
