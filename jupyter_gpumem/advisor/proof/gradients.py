"""The conditions on which code can do without a graph."""

from __future__ import annotations

import ast
from collections.abc import Collection

from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.flow.effects import NOT_FOLLOWED, TAKE_GRADIENTS, Effect, Kind, first_of
from jupyter_gpumem.advisor.flow.values import Backward, Place, Value, upstream
from jupyter_gpumem.advisor.proof.conditions import Condition, unless
from jupyter_gpumem.advisor.proof.obstacles import described, line_of, unlisted, unread_code
from jupyter_gpumem.advisor.source.syntax import is_call_of, is_switched_on

_SAME_WITHOUT_GRADIENTS: tuple[Kind, ...] = (
    *("callback", "forward", "returns", "reads-grad", "clears-grad", "mode", "write", "bind"),
    *("draws", "random", "shows", "outside"),
)
_PADDING_MASKS = ("src_key_padding_mask", "key_padding_mask")


def needs_gradients(evidence: Evidence, place: Place, statements: list[ast.stmt]) -> str | None:
    """Why the statements, which `place` begins, may not run under `no_grad`. None if nothing speaks against it."""
    program = evidence.program
    effects = program.effects.of(statements)
    if obstacle := described(unlisted(effects, *_SAME_WITHOUT_GRADIENTS)) or unread_code(evidence, effects):
        return obstacle
    if not program.training_statements.isdisjoint(statements):
        return f"what {line_of(place)} computes is also trained on"
    cell = place.top.code
    has_trained = cell.execution_count in evidence.trained_cells
    if has_trained and not first_of(program.effects.of_cells([cell]), *NOT_FOLLOWED, "backward", "step"):
        return f"weights or gradients changed in cell [{cell.execution_count}], and its source does not show where"
    has_gradients = any(it.gradient_mark for it in evidence.snapshot.holdings) and not program.record.skipped_cells
    if has_gradients and not first_of(program.record.effects, *NOT_FOLLOWED, "backward", "step", "clears-grad"):
        return "weights have gradients, and the source does not show the backward pass that gave them"
    if evidence.snapshot.layers.has_fast_path and (masked := next(filter(_may_mask_padding, effects), None)):
        fast_path = "without gradients a `TransformerEncoder` gives zeros at padded positions"
        return f"{line_of(masked.place, masked.node)} passes a mask, and {fast_path}"
    for outer in (it for it in place.chain() if isinstance(it.stmt, ast.With) and it is not place):
        casts = any(is_call_of(it.context_expr, "autocast") for it in getattr(outer.stmt, "items", ()))
        if casts and outer.stmt in program.training_statements:
            return f"`autocast` on {line_of(outer)} would reuse weights that it has converted without gradients"
    return None


def _may_mask_padding(effect: Effect) -> bool:
    if effect.kind != "forward" or not isinstance(call := effect.node, ast.Call):
        return False
    is_spread = any(it.arg is None for it in call.keywords) or any(isinstance(it, ast.Starred) for it in call.args)
    return is_spread or len(call.args) > 2 or any(is_switched_on(call, it) for it in _PADDING_MASKS)


def graph_is_unused(evidence: Evidence, name: str, values: Collection[Value]) -> Condition:
    """No code so far takes gradients through any of the values."""
    program, later = evidence.program, evidence.program.effects.since(values)
    claim = f"no cell so far takes gradients through {name}"
    if backward := program.backward_of(values):
        return unless(claim, f"{line_of(backward.place, backward.node)} may do so")
    handed_on = next(filter(None, (program.escaped.get(it.origin or it) for it in values)), None)
    if obstacle := unread_code(evidence, later) or described(handed_on or first_of(later, "unknown")):
        return unless(claim, obstacle)
    passes = (it for it in later if it.kind in TAKE_GRADIENTS and not it.place.scope.supposed)
    lost = next((it for it in passes if not any(root.graph for root in it.targets)), None)
    line = line_of(lost.place, lost.node) if lost else None
    return unless(claim, line and f"the advisor cannot tell what {line} takes gradients of")


def computed_by(evidence: Evidence, statements: Collection[ast.stmt]) -> list[Value]:
    """All that would lose its graph if the statements ran under `no_grad`."""
    values = (it for its in evidence.program.record.values.values() for it in its)
    computed = (it for it in values if it.graph and it.op in ("data", "forward"))
    return [it for it in computed if it.place and any(outer.stmt in statements for outer in it.place.chain())]


def stops_at_state(evidence: Evidence, names: str, own: Backward, states: Collection[Value]) -> Condition:
    """`own` takes gradients with respect to the states, and nothing takes any further back."""
    program = evidence.program
    stores = {it for state in states if state.node for it in program.record.stores[state.node]}
    others = (it for it in program.record.backwards if it.node is not own.node)
    other = next((it for it in others if any((x.origin or x) in stores for x in upstream(it.roots))), None)
    claim = f"gradients are taken with respect to {names}, and never go further back"
    if other is not None:
        return unless(claim, f"{line_of(other.place, other.node)} goes through them too")
    handed_on = next(filter(None, map(program.escaped.get, stores)), None)
    later = program.effects.since(stores)
    return unless(claim, unread_code(evidence, later) or described(handed_on or first_of(later, "unknown")))


def only_these_read_gradient(
    evidence: Evidence, name: str, tensor: Value, reads: Collection[ast.expr], later: list[ast.stmt]
) -> Condition:
    """`reads` stand in `later`, and are to get the gradient as it is before those statements."""
    program, claim = evidence.program, f"the same gradient is read, and nothing else reads `{name}.grad`"
    objects = {it for store in program.record.stores[tensor.node] for it in store.objects} if tensor.node else set()
    readers = (it for it in program.record.effects if it.kind == "reads-grad" and not objects.isdisjoint(it.targets))
    last = max((it.lineno for it in reads), default=0)
    adds = first_of(program.effects.of(it for it in later if it.lineno <= last), "backward")
    other = next((it for it in readers if it.node not in reads), None)
    hidden = first_of(program.effects.since([tensor]), "unknown") or program.escaped.get(tensor)
    return unless(claim, unread_code(evidence, ()) or described(other or adds or hidden))


def no_second_derivative(evidence: Evidence) -> Condition:
    record = evidence.program.record
    passes = (it for it in record.effects if it.kind in TAKE_GRADIENTS and is_switched_on(it.node, "create_graph"))
    found = next(passes, None) or first_of(record.effects, *NOT_FOLLOWED)
    return unless("no cell so far takes a gradient of a gradient", unread_code(evidence, ()) or described(found))
