"""A hook keeps collecting after its job is done, or is registered again on each run.

## Why it costs memory

A hook stays on its module until its handle is removed. One that was added to look at a single activation goes on
storing one for every later forward pass, training included. Running the cell again does not replace it, but adds a
second copy.

## Example

```python
seen = []
model.layer.register_forward_hook(lambda module, inputs, output: seen.append(output))
model(image)
```

## Fix

```python
handle = model.layer.register_forward_hook(lambda module, inputs, output: seen.append(output))
model(image)
handle.remove()
```

A hook whose handle is lost can still be removed from the module's table, such as `model.layer._forward_hooks`. The
fix's command does that, and leaves the module's other hooks in place.

## When results change

Code that reads the collected items later finds only those from before the hook was removed, so the fix says "no". The
model computes the same. A hook that also changes a layer's output or gradient is never removed.

## False alarms

A hook is a good way to collect features. It is only a note if it is registered once, and either the code reads all that
it collected or the model is run for nothing else.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.analyses.growth import (
    Suspect,
    amounts_of,
    is_table_of_hooks,
    repeated_fill,
    sharers,
    suspects,
)
from jupyter_gpumem.advisor.fixes.draft import Draft
from jupyter_gpumem.advisor.fixes.hooks import TABLES, changes_the_pass, removal, trimming
from jupyter_gpumem.advisor.flow import vocabulary
from jupyter_gpumem.advisor.flow.program import Program, locate
from jupyter_gpumem.advisor.flow.values import Call, Function, Partial, Place, Value
from jupyter_gpumem.advisor.phrases import function_of
from jupyter_gpumem.advisor.proof.conditions import change, offer
from jupyter_gpumem.advisor.rule import LEAK, Claim, Rule, recalled
from jupyter_gpumem.advisor.source.identifiers import cells_with, identifiers
from jupyter_gpumem.advisor.source.parsing import parse
from jupyter_gpumem.advisor.source.rewrite import CannotRewrite
from jupyter_gpumem.advisor.source.syntax import called_names, first_target, last_name
from jupyter_gpumem.model.evidence import main_device
from jupyter_gpumem.model.holdings import Holding, common_path
from jupyter_gpumem.model.report import Finding, Fix
from jupyter_gpumem.model.sizes import format_size, on_device

CODE = "hook-leak"

_OF_ALL_MODULES = ("forward", "forward_pre", "backward", "full_backward", "full_backward_pre")
_UNSEEN_HOOKS = ("register_hook", *(f"register_module_{module}_hook" for module in _OF_ALL_MODULES))
_ADDS = vocabulary.ADDS_ITEM | vocabulary.ADDS_ITEMS


@dataclass(frozen=True, eq=False)
class Hook:
    call: Call  # that registers it
    function: Function
    copies: int


def check(evidence: Evidence) -> Iterator[Claim]:
    snapshot, previous = evidence.snapshot, evidence.previous
    if not snapshot.hooks and not cells_with(evidence.cells, *_UNSEEN_HOOKS):
        return
    found = [suspect for suspect in suspects(evidence) if suspect.holding.arrays > 1 and suspect.index not in evidence.explained]
    was_found = any(finding.rule == CODE for finding in evidence.earlier)
    hooks_changed = was_found and (
        not previous or previous.hooks != snapshot.hooks or "remove" in identifiers(evidence.cell.source)
    )
    yield from recalled(evidence, CODE, (suspect.holding for suspect in found if not suspect.is_news and not hooks_changed))
    found = [suspect for suspect in found if (suspect.is_news or hooks_changed) and _may_collect(suspect.holding)]
    hooks = _live_hooks(evidence) if found else []
    groups: dict[ast.AST, tuple[Hook, list[Suspect]]] = {}
    for suspect in (
        sorted(found, key=lambda suspect: (is_table_of_hooks(suspect.holding), suspect.holding.length is None)) if hooks else ()
    ):
        if hook := _hook_that_fills(suspect, hooks, evidence):
            groups.setdefault(hook.function.node, (hook, []))[1].append(suspect)
    taken: set[int] = set()
    for hook, group in groups.values():
        if group[0].index not in taken and (claim := _claim(hook, group, evidence)):
            taken |= claim.holders
            yield claim


def _may_collect(holding: Holding) -> bool:
    return holding.length is not None or is_table_of_hooks(holding)


def _live_hooks(evidence: Evidence) -> list[Hook]:
    """Latest first. A module's hooks were seen by the scan. Any other lives unless the source removes one after it."""
    found, is_removed = [], False
    for call in reversed(evidence.program.record.calls):
        name = last_name(call.node)
        is_removed |= call.name == ".remove" and not call.arguments
        if name.startswith("register_") and name.endswith("hook") and call.arguments:
            for function in _functions(call.arguments[0]):
                # A hook on an activation goes away with the step's graph.
                is_lasting = not (call.receiver and any(receiver.graph and receiver.op != "leaf" for receiver in call.receiver.objects))
                seen = evidence.snapshot.hooks.get(function.name, 0)
                if copies := seen if name in TABLES else int(is_lasting and not is_removed):
                    found.append(Hook(call, function, copies))
    return found


def _functions(hook: Value) -> Iterator[Function]:
    for target in hook.objects:
        if target.op == "function":
            yield target.detail
        elif target.op == "instance" and (method := target.detail.find("__call__")):
            yield from _functions(method)
        elif isinstance(target.detail, Partial):
            yield from _functions(target.detail.callee)


def _hook_that_fills(suspect: Suspect, hooks: list[Hook], evidence: Evidence) -> Hook | None:
    stores = [] if is_table_of_hooks(suspect.holding) else repeated_fill(evidence, suspect.holding)
    if stores and stores[0].place:
        running = {place.scope.function.node for place in stores[0].place.chain() if place.scope.function}
        return next((hook for hook in hooks if hook.function.node in running), None)
    # The source does not show it, so go by what the module's table of hooks leads to.
    holdings = evidence.snapshot.holdings
    behind_hooks = sum(
        part.bytes for part in suspect.parts if any(is_table_of_hooks(holdings[at]) for at in part.holders)
    )
    is_named_elsewhere = is_table_of_hooks(suspect.holding) and any(
        repeated_fill(evidence, holdings[at]) or holdings[at].length is None
        for at in max(suspect.parts, key=lambda part: part.bytes).holders
        if not is_table_of_hooks(holdings[at]) and not holdings[at].root.is_pin and holdings[at].arrays > 1
    )
    if 2 * behind_hooks < suspect.bytes or is_named_elsewhere:
        return None
    return next((hook for hook in hooks if hook.copies > 1 or _adds_items(hook.function)), None)


def _adds_items(function: Function) -> bool:
    return not _ADDS.isdisjoint(called_names(function.node))


def _claim(hook: Hook, group: list[Suspect], evidence: Evidence) -> Claim | None:
    lead, amounts = group[0].holding, amounts_of(group)
    holders = sharers(part for suspect in group for part in suspect.parts)
    if sum(amounts.values()) < evidence.warn_above:
        return None
    is_intended = hook.copies == 1 and _is_intended(hook, lead, evidence)
    for case in (case for case in evidence.graph_cases if group[0].index in case.holders):
        if is_intended:  # the data is wanted, and the graph behind it is another rule's matter
            return None
        holders |= case.holders
        amounts = {device: amounts.get(device, 0) + case.amounts.get(device, 0) for device in {*amounts, *case.amounts}}
    path = common_path([suspect.holding for suspect in group if is_table_of_hooks(suspect.holding) == is_table_of_hooks(lead)])
    size, device = sum(amounts.values()), main_device(amounts)
    state = f"is registered {hook.copies} times" if hook.copies > 1 else "is still collecting"
    why = "A hook runs on every pass until its handle is removed"
    finding = Finding(
        CODE,
        "note" if is_intended else "warning",
        f"A hook {state}, and `{path}` holds {format_size(size)} {on_device(device)}",
        f"{why}, and registering it again adds a copy." if hook.copies > 1 else f"{why}, and stores more each time.",
        size,
        device,
        path,
        locate(hook.call.place, hook.call.node),
        fixes=(_fix(hook, lead, path, evidence, is_intended),),
        function=function_of(lead),
    )
    return Claim(finding, holders)


def _count(place: Place) -> int:
    return place.top.code.execution_count or 0


def _passes_since(hook: Hook, program: Program) -> list[Place]:
    """The statements that run a model, from the hook's cell on, by cell and line."""
    values = (value for its in program.record.values.values() for value in its if value.op == "forward")
    places = (value.place for value in values if value.place and not value.place.scope.supposed)
    outside = (next((around for around in place.chain() if not around.scope.in_model), place) for place in places)
    start = (_count(hook.call.place), hook.call.place.top.stmt.lineno)
    by_position = (((_count(place), place.top.stmt.lineno), place) for place in outside)
    return [place for position, place in sorted(by_position, key=lambda pair: pair[0]) if position >= start]


def _is_intended(hook: Hook, holding: Holding, evidence: Evidence) -> bool:
    program = evidence.program
    passes = _passes_since(hook, program)
    drivers = (call for call in program.record.calls if call.name in (".fit", ".train") and call.receiver)
    trainings = [backward.place for backward in program.record.backwards if not backward.supposed and backward.place.turns]
    trainings += [driver.place for driver in drivers if driver.receiver and not any(x.is_model for x in driver.receiver.objects)]
    trainings = [training for training in trainings if _count(training) >= _count(hook.call.place)]
    latest = max(map(_count, [hook.call.place, *passes, *trainings]))
    reads = list(_reads(_name_of(holding), hook, evidence))
    if any(is_whole and count >= latest for count, is_whole in reads):
        return True
    return (
        not reads
        and not trainings
        and all(_is_discarded(one_pass.stmt) for one_pass in passes if _count(one_pass) == latest)
    )


def _name_of(holding: Holding) -> str:
    """The last variable or attribute on its path."""
    return [holding.root.name, *(str(step.key) for step in holding.steps if step.is_attribute)][-1]


def _is_discarded(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.Assign):
        return ast.unparse(statement.targets[0]) == "_"
    return isinstance(statement, ast.Expr) and last_name(statement.value) not in _ADDS


def _reads(name: str, hook: Hook, evidence: Evidence) -> Iterator[tuple[int, bool]]:
    """Each cell that looks into the container, and whether it takes all of it and not only one end."""
    in_hook = set(ast.walk(hook.function.node)) | set(ast.walk(hook.call.node))
    definitions = {_count(hook.function.place), _count(hook.call.place)}
    latest = evidence.cells[-1].execution_count or 0 if evidence.cells else 0
    for code in evidence.cells:
        count = code.execution_count or 0
        if count < min(definitions) or name not in code.text or (parsed := parse(code.text)) is None:
            continue
        parents = {child: node for node in ast.walk(parsed.tree) for child in ast.iter_child_nodes(node)}
        functions = (node for node in ast.walk(parsed.tree) if isinstance(node, ast.FunctionDef))
        in_functions = {node for function in functions for node in ast.walk(function)}
        for node in parents:
            if isinstance(node, (ast.Name, ast.Attribute)) and last_name(node) == name and node not in in_hook:
                outer: ast.AST = node
                while isinstance(parent := parents[outer], ast.Subscript) and parent.value is outer and not _is_end(parent):
                    outer = parent
                user = parents[outer]
                is_upkeep = isinstance(user, (ast.Attribute, ast.Call)) and last_name(user) in (*_ADDS, "clear", "len")
                if isinstance(getattr(outer, "ctx", None), ast.Load) and not is_upkeep:
                    yield latest if node in in_functions else count, not isinstance(user, ast.Subscript)


def _is_end(node: ast.Subscript) -> bool:
    return ast.unparse(node.slice) in ("0", "-1")


def _fix(hook: Hook, holding: Holding, path: str, evidence: Evidence, is_intended: bool) -> Fix:
    place, node = hook.call.place, hook.call.node
    statement, reason = place.stmt, f"`{path}` then gets nothing from later passes"
    if line := changes_the_pass(hook.function):
        refusal = CannotRewrite(f"the hook also changes what the model computes, on {line}")
        return offer("Have the hook stop storing once you have what you need", change(reason), refusal=refusal)
    is_plain = place.outer is None and getattr(statement, "value", None) is node and place.code.file is None
    handle = first_target(statement) if is_plain else None
    commands = []
    if handle and hook.copies == 1:
        commands.append(f"{handle}.remove()")
    elif is_plain and (command := removal(evidence, hook.call, hook.function)):
        commands.append(command)
    # Where the code reads all that was collected, that is the user's result.
    is_read_whole = any(is_whole for _, is_whole in _reads(_name_of(holding), hook, evidence))
    if commands and not is_intended and not is_read_whole and path == holding.path and (trim := trimming(holding)):
        commands.append(trim)
        reason += ", and the command drops all its items but the first and the last"
    run = "\n".join(commands) or None
    title = "Remove the hook once it has done its job"
    with suppress(CannotRewrite):
        own = [one_pass.top.stmt for one_pass in _passes_since(hook, evidence.program) if one_pass.top.code is place.code]
        is_too_late = hook.copies == 1 and _count(place) == evidence.cell.execution_count
        if is_plain and own and not is_too_late:
            draft = Draft(evidence)
            rewrite = draft.at(place)
            if handle is None:
                handle = rewrite.fresh_name("handle", place.scope.history)
                rewrite.insert(rewrite.start(statement), f"{handle} = ")
            rewrite.insert_after(_last_use(place, own[-1], evidence.program), f"{handle}.remove()")
            return replace(draft.edits(title, change(reason)), run=run)
    title += f": keep the handle that `{last_name(node)}` returns, and call its `.remove()`"
    return offer(title, change(reason), run=run)


def _last_use(registered: Place, last_pass: ast.stmt, program: Program) -> ast.stmt:
    """A hook on gradients does its job only in the backward pass that follows."""
    backwards = (backward.place.top for backward in program.record.backwards if not backward.supposed)
    own = [place.stmt for place in backwards if place.code is registered.code]
    return max([last_pass, *own], key=lambda statement: statement.lineno)


RULE = Rule(CODE, check, LEAK, order=15)
