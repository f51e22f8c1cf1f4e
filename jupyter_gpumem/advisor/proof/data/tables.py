"""The conditions on which a sum over a table of all pairs can be had without the table."""

from __future__ import annotations

import ast

from jupyter_gpumem.advisor.proof.conditions import Condition, unless
from jupyter_gpumem.advisor.shapes.evaluation import Operation
from jupyter_gpumem.advisor.source.syntax import keyword, last_name, nodes_of, words

# Each entry of their result comes from the same entry of what they are given, and nothing is drawn at random.
_BY_ENTRY = words("""
    abs add astype clamp clip cos div divide double eq exp float gelu log long maximum minimum mul multiply pow relu
    sigmoid sin sqrt square sub subtract tanh
""")
_ONLY_SHAPES = words("expand_dims len reshape unsqueeze view")


def rows_stay_apart(reduction: Operation) -> Condition:
    """No row of the table depends on another, as it would after `softmax(0)` or `normalize`."""
    table = reduction.operands[0][0]
    calls = nodes_of(ast.Call, table)
    obstacle = None
    if other := next((it for it in calls if last_name(it) not in _BY_ENTRY | _ONLY_SHAPES), None):
        obstacle = f"`{last_name(other)}()` on line {other.lineno} may give something else for a block"
    elif nodes_of(ast.MatMult, table) or any(keyword(it, "out") for it in (*calls, reduction.node)):
        obstacle = f"line {table.lineno} does more than work on each entry"
    return unless("each row is computed as before, and none depends on another", obstacle)


def points_are_alike(difference: Operation) -> Condition:
    """A subtraction widens and broadcasts its operands, and `cdist` does neither."""
    one, other = (it for _, it in difference.operands)
    is_alike = one.dtype == other.dtype and one.shape[-1:] == other.shape[-1:]
    claim = "it takes the same differences, and only adds them in another order"
    return unless(claim, None if is_alike else "the two sets of points differ in type or in width")
