"""Whether cells can be run again, now, to give what they gave before and change nothing else."""

from __future__ import annotations

import ast
import re
from collections.abc import Collection

from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.flow.effects import NOT_FOLLOWED, Effect, Kind, first_of
from jupyter_gpumem.advisor.flow.machine import generators_in
from jupyter_gpumem.advisor.flow.values import Value
from jupyter_gpumem.advisor.proof.obstacles import described, line_of, unread_code
from jupyter_gpumem.advisor.source.identifiers import identifiers
from jupyter_gpumem.advisor.source.parsing import parse
from jupyter_gpumem.advisor.source.syntax import FunctionNode, is_call_of, names_in
from jupyter_gpumem.model.evidence import Code

_REPEATABLE: tuple[Kind, ...] = (
    *("callback", "forward", "returns", "gradient", "grad-mode", "reads-grad", "mode", "bind", "shows"),
)
_CODE = ("import", "function", "const")
_SEEDS = ("manual_seed", "reset_from_seed", "seed", "set_state", "setstate")


def against_rerun(evidence: Evidence, cells: Collection[Code]) -> str | None:
    """What speaks against it. None if nothing does."""
    program, layers = evidence.program, evidence.snapshot.layers
    effects = program.effects.of_cells(cells)
    lasting = [
        effect for effect in effects if effect.kind not in _REPEATABLE and not _changes_own_object(effect, cells)
    ]
    if training := first_of(lasting, "backward", "step"):
        return described(training)
    if obstacle := _draws_from_generator(evidence, cells) or described(next(iter(lasting), None)):
        return obstacle
    if trained := [cell.execution_count for cell in cells if cell.execution_count in evidence.trained_cells]:
        return f"weights or gradients changed in cell [{trained[0]}]"
    if obstacle := unread_code(evidence, effects):
        return obstacle
    first = first_of(effects, "forward", "mode")
    if first and first.kind == "forward" and (switch := first_of(effects, "mode")):
        return described(switch)
    if first_of(effects, "forward") and (layers.is_random or layers.is_stateful) and _may_run_unsteady(evidence, cells):
        return "a model is in training mode, where " + ("dropout is random" if layers.is_random else "BatchNorm learns")
    return _changed_input(evidence, cells) or _later_work(evidence, cells)


def against_second_try(evidence: Evidence, failed: Code) -> str | None:
    """Of a cell that an error has ended. It has no result to lose, but what it did so far must bear repeating."""
    effects = evidence.program.effects.of_cells([failed])
    harmless = (*_REPEATABLE, "draws", "random")
    lasting = (
        effect for effect in effects if effect.kind not in harmless and not _changes_own_object(effect, [failed])
    )
    if obstacle := described(next(lasting, None)) or unread_code(evidence, effects):
        return obstacle
    return _draws_from_generator(evidence, [failed]) or _changed_input(evidence, [failed])


def _draws_from_generator(evidence: Evidence, cells: Collection[Code]) -> str | None:
    for cell in cells:
        if generators := advanced_generators(evidence, cell):
            return f"cell [{cell.execution_count}] draws from `{generators[0]}`, which would move on"
    return None


def advanced_generators(evidence: Evidence, cell: Code) -> list[str]:
    """The user's own random generators from which the cell draws, and which it neither makes nor seeds itself."""
    record = evidence.program.record
    draws = [
        effect for effect in evidence.program.effects.of_cells([cell]) if effect.kind == "random" and effect.targets
    ]
    first_uses = {generator: effect for effect in reversed(draws) for generator in effect.targets}
    names = []
    for generator, first_use in first_uses.items():
        if is_made_by(generator, [cell]) or is_call_of(first_use.node, *_SEEDS):
            continue
        having = (name for name, value in record.notebook.variables.items() if generator in generators_in([value]))
        names.append(next(having, None) or ast.unparse(generator.node or first_use.node))
    return sorted(set(names))


def is_made_by(value: Value, cells: Collection[Code]) -> bool:
    if value.op == "either":
        return all(is_made_by(choice, cells) for choice in value.inputs)
    return value.place is not None and value.place.top.code in cells


def _may_run_unsteady(evidence: Evidence, cells: Collection[Code]) -> bool:
    """False if the layers that are in training mode belong only to variables that these cells cannot get at."""
    snapshot, record = evidence.snapshot, evidence.program.record
    names = {path.partition("[")[0] for path in snapshot.layers.unsteady}
    if snapshot.truncated or not names or "" in names:
        return True
    trees = (parsed.tree for cell in evidence.cells if (parsed := parse(cell.text)))
    used = names_in([node for tree in trees for node in ast.walk(tree) if isinstance(node, FunctionNode)])
    used.update(*({*record.reads.get(cell, ()), *identifiers(cell.text)} for cell in cells))
    return not names.isdisjoint(used) or ("Out" in names and any(re.fullmatch(r"_+\d*", name) for name in used))


def _changes_own_object(effect: Effect, cells: Collection[Code]) -> bool:
    def is_own(target: Value) -> bool:
        is_inside_callback = (
            effect.place.scope.supposed and target.place and target.place.scope.function and target.place.scope.supposed
        )
        return bool(is_inside_callback) or is_made_by(target, cells)

    return effect.kind == "write" and all(map(is_own, effect.targets))


def _changed_input(evidence: Evidence, cells: Collection[Code]) -> str | None:
    record = evidence.program.record
    for cell in cells:
        if cell not in record.reads:
            return f"cell [{cell.execution_count}] is too old to have been read"
        for name, found in record.reads[cell].items():
            now = record.notebook.variables.get(name)
            if not is_made_by(found, cells) and (now is None or now.objects != found.objects):
                return f"`{name}` is no longer what cell [{cell.execution_count}] began with"
    return None


def _later_work(evidence: Evidence, cells: Collection[Code]) -> str | None:
    """What other cells have done since, to the inputs or the results of these."""
    record = evidence.program.record
    order = list(record.reads)
    for cell in cells:
        later = [other for other in order[order.index(cell) + 1 :] if other not in cells]
        for name, stores in record.notebook.history.items() if later else ():
            last = stores[-1].place if stores else None
            if (
                last
                and last.top.code in later
                and any(is_made_by(store, [cell]) and store.op != "import" for store in stores)
            ):
                return f"that would undo what {line_of(last)} has put into `{name}`"
        for other in later:
            for name, found in record.reads[other].items():
                if is_made_by(found, [cell]) and any(value.op not in _CODE for value in found.objects):
                    return f"cell [{other.execution_count}] has since used `{name}`"
        if any(value.op not in _CODE for found in record.reads[cell].values() for value in found.objects):
            effects = evidence.program.effects.of_cells(later)
            changes = (effect for effect in effects if not _changes_own_object(effect, later))
            if obstacle := described(first_of(changes, *NOT_FOLLOWED, "step", "mode", "write")):
                return f"since then {obstacle}"
    return None
