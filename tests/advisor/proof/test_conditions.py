import ast

import pytest

from jupyter_gpumem.advisor.proof.conditions import change, doubt, offer, unless
from jupyter_gpumem.advisor.source.syntax import called_names, is_call_of, nodes_of
from tests.support.kernel import ROOT

HOLDS, UNKNOWN = unless("it is so", None), unless("all is followed", "line 3 is not")


@pytest.mark.parametrize(
    ("conditions", "keeps_results", "reason"),
    [
        ([], None, ""),
        ([HOLDS], True, "it is so"),
        ([HOLDS, UNKNOWN], None, "they stay the same if all is followed, but line 3 is not"),
        ([doubt("maybe"), HOLDS, change("they differ")], False, "they differ"),
    ],
)
def test_only_conditions_that_all_hold_give_a_yes(conditions, keeps_results, reason):
    fix = offer("Title", *conditions)
    assert (fix.keeps_results, fix.reason) == (keeps_results, reason)


def test_no_rule_can_pass_in_a_yes():
    for path in (ROOT / "jupyter_gpumem" / "advisor").rglob("*.py"):
        tree = ast.parse(path.read_text(encoding="utf-8"))
        calls = [it for it in nodes_of(ast.Call, tree) if not is_call_of(it, "Switch")]  # a row states a library's fact
        used = called_names(tree) | {it.arg for call in calls for it in call.keywords}
        assert path.name == "conditions.py" or not used & {"Fix", "Condition", "keeps_results", "holds"}, path
        assert "proof" in path.relative_to(ROOT).parts or "unless" not in used, path
