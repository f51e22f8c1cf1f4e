"""The borders that import-linter cannot see."""

import ast
from collections import Counter

from jupyter_gpumem.advisor.rules import all_rules
from tests.support.kernel import ROOT

MODULES = sorted((ROOT / "jupyter_gpumem").rglob("*.py"))
PUBLIC_SHELL_API = """
    config configurables display_pub events input_transformers_cleanup meta register_magic_function run_cell
    run_line_magic set_next_input showtraceback user_ns
"""


def is_shell(node):
    return getattr(node, "id", getattr(node, "attr", None)) in ("shell", "_shell")


def shell_attributes(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        match node:
            case ast.Attribute(owner, name) if is_shell(owner):
                yield name
            case ast.Call(ast.Name("getattr" | "hasattr"), [owner, ast.Constant(name), *_]) if is_shell(owner):
                yield name


def test_only_one_module_knows_the_insides_of_ipython():
    knowing = [it.name for it in MODULES if set(shell_attributes(it)) - set(PUBLIC_SHELL_API.split())]
    assert knowing == ["ipython_compat.py"]


def test_no_folder_is_a_heap():
    sizes = Counter(
        it.parent for it in MODULES if it.parent.name not in ("rules", "fixes", "commands", "frameworks", "switches")
    )
    assert [folder.name for folder, size in sizes.items() if size > 15] == []


def test_each_rule_has_its_file_of_tests():
    files = {it.stem for it in (ROOT / "tests/advisor/rules").glob("test_*.py")}
    assert files == {f"test_{it.code.replace('-', '_')}" for it in all_rules()}
