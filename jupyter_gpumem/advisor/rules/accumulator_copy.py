"""Gradient accumulation builds a whole new list of sums on each step.

## Why it costs memory

Gradients are as large as the model. While the new list is built, the old one and the step's gradients are still there:
three copies where two are enough. The same goes for the last step's gradients, which live on while the next are
computed. No graph is kept, and nothing grows from step to step. So `tf.stop_gradient` does not help.

## Example

```python
gradients = tape.gradient(loss, weights)
summed = [so_far + new for so_far, new in zip(summed, gradients)]
```

## Fix

Replace the sums one at a time, and drop the step's gradients:

```python
gradients = tape.gradient(loss, weights)
for at, (so_far, new) in enumerate(zip(summed, gradients)):
    summed[at] = so_far + new
del gradients
```

In torch, `backward()` adds to `.grad` in place, so a list of sums is seldom needed at all.

## When results change

They do not. Each sum is computed by the same expression, so `None` and `IndexedSlices` are treated as before.

## False alarms

A list that is rebuilt only once, or from anything but gradients, is not reported. Nor is code under `tf.function`.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.fixes.add_in_place import add_in_place, rebuilds
from jupyter_gpumem.advisor.fixes.draft import Draft
from jupyter_gpumem.advisor.flow.program import Program, locate
from jupyter_gpumem.advisor.flow.values import Place, Stored, Value, freeze, handed_on, upstream
from jupyter_gpumem.advisor.phrases import function_of, named
from jupyter_gpumem.advisor.proof.conditions import offer
from jupyter_gpumem.advisor.proof.obstacles import all_is_followed
from jupyter_gpumem.advisor.rule import WASTE, Claim, Rule
from jupyter_gpumem.advisor.source.rewrite import CannotRewrite
from jupyter_gpumem.advisor.source.syntax import assigned_in, is_call_of, last_name, mentions, names_in, nodes_of
from jupyter_gpumem.model.evidence import main_device
from jupyter_gpumem.model.holdings import Holding
from jupyter_gpumem.model.report import Finding, Fix
from jupyter_gpumem.model.sizes import format_size, on_device

CODE = "accumulator-copy"

_MOST_LISTS = 8
_MOST_TIMES_WEIGHTS = 4  # gradients are as large as the model, so a far larger list is something else
_TITLE = "Add in place, and drop the step's gradients"


def check(evidence: Evidence) -> Iterator[Claim]:
    snapshot = evidence.snapshot
    most_bytes = _MOST_TIMES_WEIGHTS * sum(breakdown.parameters for breakdown in snapshot.breakdown.values())
    lists = [
        (index, holding)
        for index, holding in enumerate(snapshot.holdings)
        if _is_list_of_arrays(holding) and evidence.warn_above <= holding.owned_bytes <= most_bytes
    ]
    for index, holding in lists[:_MOST_LISTS]:
        stores = handed_on(evidence.program.candidates(holding, snapshot.stack))
        store = next((store for store in stores if _accumulates(store, evidence.program)), None)
        if store and store.place and _is_news(store.place, evidence):
            yield Claim(_finding(holding, store, store.place, evidence), frozenset([index]))


def _is_list_of_arrays(holding: Holding) -> bool:
    if (holding.length or 0) <= 1 or holding.arrays <= 1 or holding.graph:
        return False
    return not holding.root.is_pin and holding.root.kind != "temporary"


def _is_news(place: Place, evidence: Evidence) -> bool:
    """The copy was a peak of the cell that ran the loop. Later cells have nothing to gain."""
    return evidence.previous is None or place.top.code.execution_count == evidence.cell.execution_count


def _accumulates(store: Value, program: Program) -> bool:
    """Whether it is `x = [... x ...]` in a loop, or the same through a helper, with gradients among its inputs."""
    place, statement = store.place, store.node
    if place is None or not place.turns or not isinstance(statement, ast.Assign):
        return False
    if _is_under_tf_function(place):
        return False
    rebuilt = rebuilds(statement.value)
    if not rebuilt and not any(isinstance(value.node, ast.ListComp) for value in store.objects):
        return False
    old_sums = set(mentions(statement.value, ast.unparse(statement.targets[0])))
    if not old_sums:
        return False
    if any(map(_is_list_of_gradients, _other_inputs(rebuilt or statement.value, old_sums, program))):
        return True
    return any(node.attr == "grad" for node in nodes_of(ast.Attribute, statement.value))


def _is_under_tf_function(place: Place) -> bool:
    return any("function" in outer.scope.function.decorators for outer in place.chain() if outer.scope.function)


def _other_inputs(expression: ast.AST, old_sums: set[ast.expr], program: Program) -> Iterator[Value]:
    """The values that the expression reads, besides the old sums and a comprehension's own variables."""
    local_names = assigned_in(expression)
    for node in ast.walk(expression):
        if not isinstance(node, (ast.Name, ast.Attribute, ast.Call)):
            continue
        if old_sums.isdisjoint(ast.walk(node)) and local_names.isdisjoint(names_in(node)):
            yield from program.record.latest(node)


def _is_list_of_gradients(value: Value) -> bool:
    """A norm of the gradients does not count: `[g / norm for g in gradients]` clips, and does not accumulate."""

    def is_no_reduction(source: Value) -> bool:
        return not is_call_of(source.node, "global_norm", "norm", "add_n", "sum")

    return any(
        isinstance(source.node, (ast.Call, ast.Attribute)) and last_name(source.node) in ("gradient", "grad")
        for source in upstream([freeze(value)], is_no_reduction)
    )


def _finding(holding: Holding, store: Value, place: Place, evidence: Evidence) -> Finding:
    device = main_device(holding.owned)
    size = f"{format_size(holding.owned_bytes)} {on_device(device)}"
    return Finding(
        CODE,
        "warning",
        f"{named(holding)} is built anew on each step, which takes a second copy of its {size}",
        why="The old sums, the step's gradients and the new sums are all alive at once. No graph is kept.",
        bytes=holding.owned_bytes,
        device=device,
        holder=holding.path,
        location=locate(place),
        fixes=(_fix(store, place, evidence),),
        standing=False,
        function=function_of(holding),
    )


def _fix(store: Value, place: Place, evidence: Evidence) -> Fix:
    draft = Draft(evidence)
    try:
        add_in_place(draft, place, _gradients_of_step(store, place, evidence.program))
        return draft.fix(_TITLE, all_is_followed(evidence, "each sum is computed as before", [store]))
    except CannotRewrite as refusal:
        how = "`for at, new in enumerate(gradients): sums[at] = sums[at] + new`, then `del gradients`"
        return offer(f"{_TITLE}: {how}", refusal=refusal)


def _gradients_of_step(store: Value, place: Place, program: Program) -> dict[str, Place]:
    """The variables with gradients that the statement reads and its loop assigns, each with that assignment."""
    gradients = {}
    for name in nodes_of(ast.Name, place.stmt):
        for value in program.record.latest(name):
            is_other_assignment = isinstance(value.node, ast.Assign) and value.node is not store.node
            if not isinstance(value, Stored) or value.place is None or not is_other_assignment:
                continue
            is_in_loop = value.place.is_in(place.turns[-1].loop) and value.place.scope is place.scope
            if is_in_loop and _is_list_of_gradients(value):
                gradients[name.id] = value.place
    return gradients


RULE = Rule(CODE, check, WASTE, order=30)
