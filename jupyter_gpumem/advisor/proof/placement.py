"""The conditions on which a data set may stay in RAM, while each of its batches is moved to the device."""

from __future__ import annotations

import ast

from jupyter_gpumem.advisor.analyses.batch_loops import move_in
from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.analyses.failure import Stop
from jupyter_gpumem.advisor.flow.effects import first_of
from jupyter_gpumem.advisor.flow.values import Place, upstream
from jupyter_gpumem.advisor.proof.conditions import Condition, change, unless
from jupyter_gpumem.advisor.proof.obstacles import line_of
from jupyter_gpumem.advisor.source.syntax import is_call_of, keyword, nodes_of, own_expressions, root_name, walk

_HOLD_IT = ("DataLoader", "Subset", "TensorDataset", "len", "random_split")


def same_from_ram(evidence: Evidence, name: str, made: Place, edited: list[Stop]) -> Condition:
    """`made` put `name` on the device, and the edit moves the batches that the `edited` code takes."""
    program = evidence.program
    moves = [move_in(expression) for expression in own_expressions(made.stmt)]
    is_drawn = first_of(program.effects.of([made.stmt]), "draws", "random") is not None
    if is_drawn and any(keyword(move, "device") for move in moves):
        return change(f"{line_of(made)} then draws other random numbers, since RAM has a generator of its own")
    data = {stored for store in program.record.stores.get(made.stmt, ()) for stored in store.objects}
    own = {ast.dump(node) for stop in edited for node in walk(stop.body) if isinstance(node, ast.stmt)}
    claim = f"the same numbers reach the model, and no other code so far needs `{name}` on the device"
    for effect in program.record.effects:
        if effect.kind == "write" and effect.place.turns and not data.isdisjoint(effect.targets):
            return change(f"{line_of(effect.place)} changes a batch in place, which then no longer changes `{name}`")
    for statement, place in program.record.places.items():
        if place.moment > made.moment and ast.dump(statement) not in own:
            for read in _reads(statement):
                values = program.record.values.get(read, [])[-1:]
                is_held = upstream(
                    values, lambda value: value.op in ("store", "either") or is_call_of(value.node, *_HOLD_IT)
                )
                reached = {
                    tensor for value in is_held for source in (value, *value.inputs) for tensor in source.objects
                }
                if not data.isdisjoint(reached):
                    return unless(claim, f"{line_of(place)} uses `{root_name(read)}` as it is")
    return unless(claim, None)


def _reads(statement: ast.stmt) -> list[ast.Name]:
    """The names whose values it computes with. To wrap a tensor in a loader, or to ask for its size, is not that."""
    expressions = own_expressions(statement)
    harmless: set[ast.AST] = {
        node.value for node in nodes_of(ast.Attribute, expressions) if node.attr in ("shape", "size")
    }
    harmless |= {
        argument for call in nodes_of(ast.Call, expressions) if is_call_of(call, *_HOLD_IT) for argument in call.args
    }
    return [node for node in nodes_of(ast.Name, expressions) if node not in harmless]
