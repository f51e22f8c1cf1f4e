"""Makes an accumulator that is rebuilt on each step replace its items one at a time.

The user's own expression for an item is kept, so `None`, sparse gradients and scaling all work as they did.
"""

from __future__ import annotations

import ast
import copy
from collections.abc import Collection, Mapping

from jupyter_gpumem.advisor.fixes.draft import Draft
from jupyter_gpumem.advisor.flow.values import Place
from jupyter_gpumem.advisor.source.parsing import parse
from jupyter_gpumem.advisor.source.rewrite import CannotRewrite, Rewrite
from jupyter_gpumem.advisor.source.syntax import assigned_in, is_call_of, last_name, mentions, names_in, nodes_of

_ONLY_READS = ("zip", "enumerate", "len", "map", "map_structure", "clip_by_global_norm", "apply")


def rebuilds(expression: ast.expr | None) -> ast.ListComp | ast.Call | None:
    """The comprehension or `map` with which `expression` builds a list item by item."""
    if isinstance(expression, ast.Call) and last_name(expression) == "list" and len(expression.args) == 1:
        expression = expression.args[0]
    if isinstance(expression, ast.GeneratorExp):
        return ast.copy_location(ast.ListComp(expression.elt, expression.generators), expression)
    if isinstance(expression, ast.Call) and is_call_of(expression, "map", "map_structure"):
        return expression
    return expression if isinstance(expression, ast.ListComp) else None


def add_in_place(draft: Draft, place: Place, gradients: Mapping[str, Place]) -> None:
    """`gradients` are the variables that hold the step's gradients, each with the place that fills it."""
    statement, rewrite = place.stmt, draft.at(place)
    stores = (binding for history in place.scope.history.values() for binding in history)
    cells = filter(None, (parse(text) for text in {store.place.code.text for store in stores if store.place}))
    trees: list[ast.AST] = [place.scope.function.node] if place.scope.function else [cell.tree for cell in cells]
    if not isinstance(statement, ast.Assign) or len(statement.targets) > 1 or not (built := rebuilds(statement.value)):
        raise CannotRewrite("it is not a plain assignment of a comprehension")
    target = statement.targets[0]
    summed, taken = rewrite.text(target), {*place.scope.variables, *place.scope.top.variables}
    at = rewrite.fresh_name("at", taken)
    variables, iterable, item = _loop(built, target, rewrite, taken)
    lines = [f"for {at}, {variables} in enumerate({iterable}):", f"\t{summed}[{at}] = {item}"]
    if not _is_sole_owner(target, trees):
        lines.insert(0, f"{summed} = list({summed})")
    rewrite.replace_statement(statement, *lines)
    for name, filled in gradients.items():
        if not _is_read_in_a_function(draft, filled, name):
            _drop(rewrite, place, filled, name, trees)


def _loop(built: ast.ListComp | ast.Call, target: ast.expr, rewrite: Rewrite, taken: set[str]) -> tuple[str, str, str]:
    """The loop's variables, what it goes over, and the new item."""
    if isinstance(built, ast.Call):
        if len(built.args) != 3 or built.keywords:
            raise CannotRewrite("it does not map over two lists")
        pair = f"({rewrite.fresh_name('left', taken)}, {rewrite.fresh_name('right', taken)})"
        function, *lists = built.args
        return pair, f"zip({', '.join(map(rewrite.text, lists))})", rewrite.operand(function) + pair
    source = built.generators[0]
    if len(built.generators) > 1 or source.ifs:
        raise CannotRewrite("the comprehension may skip items")
    own = names_in(source.target)
    indexed = [
        part for part in ast.walk(built.elt) if isinstance(part, ast.Subscript) and ast.unparse(part.slice) in own
    ]
    if not set(mentions(built.elt, ast.unparse(target))) <= {subscript.value for subscript in indexed}:
        raise CannotRewrite("an item depends on the other items")
    if not _has_one_turn_for_each_item(source, target, indexed, built.elt):
        raise CannotRewrite("the new list may be longer than the old, or in another order")
    # A comprehension's variables are its own, and a loop's are not.
    renamed = {name: rewrite.fresh_name(name, taken) for name in sorted(own & taken)}

    def text(node: ast.expr) -> str:
        if not renamed:
            return rewrite.text(node)
        twin = copy.deepcopy(node)
        for part in ast.walk(twin):
            if isinstance(part, ast.Name):
                part.id = renamed.get(part.id, part.id)
        return ast.unparse(twin)

    variables = text(source.target)
    bare = isinstance(source.target, ast.Tuple) and not (variables[0] == "(" and variables[-1] == ")")
    return f"({variables})" if bare else variables, rewrite.text(source.iter), text(built.elt)


def _has_one_turn_for_each_item(
    source: ast.comprehension, target: ast.expr, indexed: list[ast.Subscript], item: ast.expr
) -> bool:
    """Whether turn number n reads item number n of the old list, and no other."""
    summed, iterable = ast.unparse(target), source.iter
    counter = source.target if is_call_of(iterable, "range") and len(getattr(iterable, "args", ())) == 1 else None
    match iterable, source.target:
        case ast.Call(ast.Name("enumerate"), [inner], []), ast.Tuple([first, _]):
            iterable, counter = inner, first
    own = [subscript for subscript in indexed if ast.unparse(subscript.value) == summed]
    if any(counter is None or ast.unparse(subscript.slice) != ast.unparse(counter) for subscript in own):
        return False
    lists = iterable.args if isinstance(iterable, ast.Call) and is_call_of(iterable, "zip") else [iterable]
    if summed in map(ast.unparse, lists) or ast.unparse(iterable) == f"range(len({summed}))":
        return True
    # Under a condition, as in `new if step == 0 else sums[at] + new`, the old list may have no such item.
    arms = [arm for node in nodes_of(ast.IfExp, item) for arm in (node.body, node.orelse)]
    return any(not any(subscript in nodes_of(ast.Subscript, arm) for arm in arms) for subscript in own) or (
        bool(arms) and all(mentions(arm, summed) for arm in arms)
    )


def _is_sole_owner(target: ast.expr, trees: Collection[ast.AST]) -> bool:
    """Whether the list is always made fresh for this name and never handed on, so that nobody sees it change."""
    if not isinstance(target, ast.Name):
        return False
    harmless: set[ast.AST] = set()
    for node in (node for tree in trees for node in ast.walk(tree)):
        if isinstance(node, ast.Assign) and len(node.targets) == 1:
            left, right = node.targets[0], node.value
            both = isinstance(left, ast.Tuple) and isinstance(right, ast.Tuple)
            pairs = zip(left.elts, right.elts, strict=False) if both else [(left, right)]  # type: ignore[attr-defined]
            harmless.update(name for name, value in pairs if rebuilds(value))
        elif isinstance(node, ast.Call) and last_name(node) in _ONLY_READS:
            harmless.update(node.args)
        elif isinstance(node, (ast.comprehension, ast.For)):
            harmless.add(node.iter)
        elif isinstance(node, ast.Subscript):
            harmless.add(node.value)
        elif isinstance(node, ast.arg) and node.arg == target.id:
            return False
    return all(mention in harmless for tree in trees for mention in mentions(tree, target.id))


def _is_read_in_a_function(draft: Draft, filled: Place, name: str) -> bool:
    """Where such a function is called, the source around the loop does not mention the variable."""
    functions = (function.node for function in draft.program.record.functions if function.scope is filled.scope)
    return any(
        mentions(function, name) and name not in assigned_in(function) | _parameters(function) for function in functions
    )


def _parameters(function: ast.AST) -> set[str]:
    return {node.arg for node in nodes_of(ast.arg, function)}


def _drop(rewrite: Rewrite, place: Place, gradients: Place, name: str, trees: Collection[ast.AST]) -> None:
    """Without this, one step's gradients are still there while the next step's are computed."""
    holder = next((enclosing.stmt for enclosing in place.chain() if enclosing.block is gradients.block), None)
    block = gradients.block
    if holder is None or block.index(holder) <= block.index(gradients.stmt):
        return
    rest = block[block.index(gradients.stmt) :]
    inside = {mention for statement in rest for mention in mentions(statement, name)}
    own = [tree for tree in trees if block[0] in set(ast.walk(tree))]
    if all(mention in inside for tree in own for mention in mentions(tree, name)):
        rewrite.insert_after([statement for statement in rest if mentions(statement, name)][-1], f"del {name}")
    elif len(mentions(gradients.stmt, name)) == 1:
        rewrite.insert_before(gradients.stmt, f"{name} = None")
