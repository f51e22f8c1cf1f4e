"""A loaded checkpoint that outlives its copy into the model. Which rule says so depends on where it lies."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import replace

from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.analyses.growth import sharers
from jupyter_gpumem.advisor.fixes.draft import Draft
from jupyter_gpumem.advisor.fixes.retry import retry
from jupyter_gpumem.advisor.fixes.steps import failed_cell
from jupyter_gpumem.advisor.flow.program import locate
from jupyter_gpumem.advisor.flow.values import Place, Value, freeze, upstream
from jupyter_gpumem.advisor.phrases import function_of, named
from jupyter_gpumem.advisor.proof.conditions import doubt, offer
from jupyter_gpumem.advisor.proof.releases import checkpoint_is_not_read_again
from jupyter_gpumem.advisor.rule import Claim
from jupyter_gpumem.advisor.source.identifiers import cells_with
from jupyter_gpumem.advisor.source.rewrite import CannotRewrite
from jupyter_gpumem.advisor.source.syntax import Nodes, is_call_of, nodes_of
from jupyter_gpumem.model.evidence import main_device, total
from jupyter_gpumem.model.holdings import Holding
from jupyter_gpumem.model.paths import Root
from jupyter_gpumem.model.report import Finding, Fix
from jupyter_gpumem.model.sizes import format_size, on_device

_LOADS = ("load", "load_file", "load_state_dict_from_url", "load_url", "loads")
_MAPPINGS = ("dict", "OrderedDict")


def loaded_checkpoints(evidence: Evidence, roots: set[Root], code: str) -> Iterator[Claim]:
    """Among those variables, as notes of the rule `code`."""
    snapshot = evidence.snapshot
    for root in roots if roots and cells_with(evidence.cells, "load_state_dict") else ():
        own = {at: holding for at, holding in enumerate(snapshot.holdings) if holding.root == root}
        if not any(holding.kind in _MAPPINGS and holding.arrays > 1 for holding in own.values()) or any(
            holding.is_model for holding in own.values()
        ):
            continue
        # Its parts may have names of their own: `weights = checkpoint["model"]`.
        parts = [
            part
            for part in snapshot.parts
            if not part.holders.isdisjoint(own) and all(_is_plain(snapshot.holdings[at]) for at in part.holders)
        ]
        amounts = total(parts)
        if sum(amounts.values()) >= evidence.warn_above and not own.keys() & evidence.explained:
            others = (
                snapshot.holdings[at] for part in parts if 16 * part.bytes >= evidence.warn_above for at in part.holders
            )
            group = {holding.root: holding for holding in sorted(others, key=lambda holding: (-holding.arrays, len(holding.steps)))[::-1]}
            holders = sorted((holding for holding in reversed(group.values()) if not holding.root.is_pin), key=lambda holding: -holding.arrays)
            if holders and (found := _loaded(holders[0], evidence)):
                finding = _finding(code, holders, amounts, *found, evidence)
                yield Claim(finding, sharers(parts), is_waste=bool(finding.fixes[0].edits))


def _is_plain(holding: Holding) -> bool:
    return not holding.is_model and (not holding.weight_bytes or holding.kind in _MAPPINGS)


def _loaded(holding: Holding, evidence: Evidence) -> tuple[Value, Place] | None:
    """The store that gave the checkpoint its name, and the statement that has copied it into a model."""
    program, stack = evidence.program, evidence.snapshot.stack
    for start in program.candidates(replace(holding, steps=()), stack)[:1]:
        if not any(is_call_of(source.node, *_LOADS) for source in upstream([start], lambda _: True)[:6]):
            continue
        for call in reversed(program.record.calls):
            given = upstream(map(freeze, call.arguments), lambda _: True) if call.name == ".load_state_dict" else []
            here = [
                frame
                for frame in stack
                if frame.code.text == call.place.code.text and frame.function == (holding.root.function or "<module>")
            ]
            is_ahead = evidence.is_unfinished(holding) and any(
                frame.line <= (call.place.stmt.end_lineno or 0) for frame in here
            )
            if not set(start.objects).isdisjoint(given) and not is_ahead:
                return start, call.place
    return None


def _finding(
    code: str, holders: list[Holding], amounts: dict[str, int], start: Value, copied: Place, evidence: Evidence
) -> Finding:
    size, device, lead = sum(amounts.values()), main_device(amounts), replace(holders[0], steps=())
    names = [
        holder.root.name
        for holder in holders
        if (holder.root.kind, holder.root.function) == (lead.root.kind, lead.root.function)
    ]
    fix = _deletion(names, lead.root.kind == "global", start.place, evidence)
    return Finding(
        code,
        "note",
        f"{named(lead)} still holds the loaded checkpoint, {format_size(size)} {on_device(device)}",
        "`load_state_dict` has copied it into the model, so the weights are in memory twice.",
        size,
        device,
        lead.path,
        locate(start.place or copied),
        fixes=(fix,),
        function=function_of(lead),
    )


def _deletion(names: list[str], is_global: bool, made: Place | None, evidence: Evidence) -> Fix:
    title, command = "Delete the checkpoint after its last use", f"del {', '.join(names)}"
    try:
        if made is None or (last := _last_use(names, made, evidence)) is None:
            raise CannotRewrite(f"the last use of `{names[0]}` is not in the block that loads it")
        condition, draft = checkpoint_is_not_read_again(evidence, made, last, names), Draft(evidence)
        draft.at(made).insert_after(last, command)
        if failed := failed_cell(evidence):
            is_left = is_global and made.top.code is not failed
            return retry(draft, title, condition, first=[command] if is_left else [])
        return replace(draft.edits(title, condition), run=command if is_global else None)
    except CannotRewrite as refusal:
        condition = doubt(f"the model has its own copy, so it depends on whether any code still reads `{names[0]}`")
        if is_global:
            return offer(title, condition, run=command, refusal=refusal)
        return offer(f"{title}: `{command}`", condition, refusal=refusal)


def _last_use(names: list[str], made: Place, evidence: Evidence) -> ast.stmt | None:
    """The statement after which nothing reads the names, if all that do stand in the block that binds them."""

    def mentions(nodes: Nodes) -> list[ast.Name]:
        return [node for node in nodes_of(ast.Name, nodes) if node.id in names]

    users = [statement for statement in made.block if mentions(statement)]
    inside = set(mentions(users))
    bound = {target.id for statement in users if isinstance(statement, ast.Assign) for target in mentions(statement.targets)}
    values, function = evidence.program.record.values, made.scope.function
    stores = {store for name in names for store in made.scope.history.get(name, ())}
    reads = {
        node
        for node, its in values.items()
        if isinstance(node, ast.Name) and node.id in names and not stores.isdisjoint(its)
    }
    is_simple = users and not isinstance(users[-1], (ast.Return, ast.FunctionDef, ast.ClassDef)) and bound == set(names)
    return (
        users[-1]
        if is_simple and reads <= inside and (function is None or set(mentions(function.node)) <= inside)
        else None
    )
