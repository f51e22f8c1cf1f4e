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
from jupyter_gpumem.advisor.flow.values import Value, freeze, handed_on, upstream
from jupyter_gpumem.advisor.phrases import function_of, named
from jupyter_gpumem.advisor.proof.conditions import offer
from jupyter_gpumem.advisor.proof.obstacles import all_is_followed
from jupyter_gpumem.advisor.rule import WASTE, Claim, Rule
from jupyter_gpumem.advisor.source.rewrite import CannotRewrite
from jupyter_gpumem.advisor.source.syntax import assigned_in, is_call_of, last_name, mentions, names_in, nodes_of
from jupyter_gpumem.model.evidence import main_device
from jupyter_gpumem.model.report import Finding, Fix
from jupyter_gpumem.model.sizes import format_size, on_device

CODE = "accumulator-copy"

_MOST_LISTS = 8
_TITLE = "Add in place, and drop the step's gradients"


def check(evidence: Evidence) -> Iterator[Claim]:
    snapshot = evidence.snapshot
    weight_bytes = sum(breakdown.parameters for breakdown in snapshot.breakdown.values())
    lists = [
        (at, holding)
        for at, holding in enumerate(snapshot.holdings)
        if (holding.length or 0) > 1 and holding.arrays > 1 and not holding.graph and not holding.root.is_pin
        if evidence.warn_above <= holding.owned_bytes <= 4 * weight_bytes and holding.root.kind != "temporary"
    ]
    for at, holding in lists[:_MOST_LISTS]:
        program = evidence.program
        stores = handed_on(program.candidates(holding, snapshot.stack))
        store = next((store for store in stores if _accumulates(store, program)), None)
        # The copy was a peak of the cell that ran the loop. Later cells have nothing to gain.
        if store is None or store.place is None or not _is_news(store, evidence):
            continue
        device = main_device(holding.owned)
        size = f"{format_size(holding.owned_bytes)} {on_device(device)}"
        finding = Finding(
            CODE,
            "warning",
            f"{named(holding)} is built anew on each step, which takes a second copy of its {size}",
            "The old sums, the step's gradients and the new sums are all alive at once. No graph is kept.",
            holding.owned_bytes,
            device,
            holding.path,
            locate(store.place),
            fixes=(_fix(store, evidence),),
            standing=False,
            function=function_of(holding),
        )
        yield Claim(finding, frozenset([at]))


def _is_news(store: Value, evidence: Evidence) -> bool:
    count = evidence.cell.execution_count
    return evidence.previous is None or store.place is None or store.place.top.code.execution_count == count


def _accumulates(store: Value, program: Program) -> bool:
    """`x = [... x ...]` in a loop, or the same through a helper, with gradients among what goes in."""
    place, statement = store.place, store.node
    if place is None or not place.turns or not isinstance(statement, ast.Assign):
        return False
    if any("function" in outer.scope.function.decorators for outer in place.chain() if outer.scope.function):
        return False
    built = rebuilds(statement.value)
    is_rebuilt = built or any(isinstance(value.node, ast.ListComp) for value in store.objects)
    if not is_rebuilt or not (own := set(mentions(statement.value, ast.unparse(statement.targets[0])))):
        return False
    lists = [node for node in ast.walk(built or statement.value) if isinstance(node, (ast.Name, ast.Attribute, ast.Call))]
    local = assigned_in(built or statement.value)
    others = [node for node in lists if own.isdisjoint(ast.walk(node)) and not local & names_in(node)]
    values = [value for node in others for value in program.record.values.get(node, [])[-1:]]
    return any(map(_is_list_of_gradients, values)) or any(
        node.attr == "grad" for node in nodes_of(ast.Attribute, statement.value)
    )


def _is_list_of_gradients(value: Value) -> bool:
    """A norm of the gradients does not count: `[g / norm for g in gradients]` clips, and does not accumulate."""

    def is_list(source: Value) -> bool:
        return not is_call_of(source.node, "global_norm", "norm", "add_n", "sum")

    nodes = (source.node for source in upstream([freeze(value)], is_list) if isinstance(source.node, (ast.Call, ast.Attribute)))
    return any(last_name(node) in ("gradient", "grad") for node in nodes)


def _fix(store: Value, evidence: Evidence) -> Fix:
    program, place = evidence.program, store.place
    assert place is not None
    draft = Draft(evidence)
    names = (node for node in ast.walk(place.stmt) if isinstance(node, ast.Name))
    read = ((name.id, value) for name in names for value in program.record.values.get(name, [])[-1:])
    gradients = (
        (name, value.place)
        for name, value in read
        if value.op == "store" and value.place and isinstance(value.node, ast.Assign) and value.node is not store.node
        if value.place.is_in(place.turns[-1].loop) and value.place.scope is place.scope and _is_list_of_gradients(value)
    )
    try:
        add_in_place(draft, place, dict(gradients))
        return draft.fix(_TITLE, all_is_followed(evidence, "each sum is computed as before", [store]))
    except CannotRewrite as refusal:
        how = "`for at, new in enumerate(gradients): sums[at] = sums[at] + new`, then `del gradients`"
        return offer(f"{_TITLE}: {how}", refusal=refusal)


RULE = Rule(CODE, check, WASTE, order=30)
