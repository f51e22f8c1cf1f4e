"""The conditions on which code can do without a graph."""

from __future__ import annotations

import ast
from collections.abc import Collection

from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.analyses.graph_cases import Member
from jupyter_gpumem.advisor.flow.effects import LEFT_OPEN, NOT_FOLLOWED, TAKE_GRADIENTS, Effect, Kind, first_of
from jupyter_gpumem.advisor.flow.values import Backward, Place, Value, freeze, upstream
from jupyter_gpumem.advisor.proof.conditions import Condition, change, unless
from jupyter_gpumem.advisor.proof.obstacles import WouldChangeResults, described, line_of, unlisted, unread_code
from jupyter_gpumem.advisor.source.syntax import is_call_of, is_switched_on, last_name

_SAME_WITHOUT_GRADIENTS: tuple[Kind, ...] = (
    *("reads-grad", "clears-grad", "mode", "write", "bind"),
    *("draws", "random", "shows", "outside"),
)
_NEED_A_GRAPH = ("register_hook", "retain_grad")
PADDING_MASKS = ("src_key_padding_mask", "key_padding_mask")


def hides_no_gradients(evidence: Evidence, statement: ast.stmt) -> Condition:
    return unless("the statement takes no gradients", may_hide_gradients(evidence, [statement]))


def may_hide_gradients(evidence: Evidence, statements: list[ast.stmt]) -> str | None:
    """Code that the statements run, and that was not followed."""
    effects = evidence.program.effects.of(statements)
    return described(first_of(effects, *NOT_FOLLOWED, "awaits")) or unread_code(evidence, effects)


def shows_need_of_gradients(evidence: Evidence, place: Place, statements: list[ast.stmt]) -> str | None:
    """What the source or the run shows against `no_grad` around the statements."""
    program = evidence.program
    effects = program.effects.of(statements)
    if obstacle := described(unlisted(effects, *_SAME_WITHOUT_GRADIENTS, *LEFT_OPEN)):
        return obstacle
    if not program.training_statements.isdisjoint(statements):
        return f"what {line_of(place)} computes is also trained on"
    cell = place.top.code
    has_trained = cell.execution_count in evidence.trained_cells
    if has_trained and not first_of(program.effects.of_cells([cell]), *NOT_FOLLOWED, "backward", "step"):
        return f"weights or gradients changed in cell [{cell.execution_count}], and its source does not show where"
    has_gradients = (
        any(holding.gradient_mark for holding in evidence.snapshot.holdings) and not program.record.skipped_cells
    )
    if has_gradients and not first_of(program.record.effects, *NOT_FOLLOWED, "backward", "step", "clears-grad"):
        return "weights have gradients, and the source does not show the backward pass that gave them"
    if evidence.snapshot.layers.has_fast_path and (masked := next(filter(may_mask_padding, effects), None)):
        fast_path = "without gradients a `TransformerEncoder` gives zeros at padded positions"
        return f"{line_of(masked.place, masked.node)} passes a mask, and {fast_path}"
    for outer in (around for around in place.chain() if isinstance(around.stmt, ast.With) and around is not place):
        casts = any(is_call_of(item.context_expr, "autocast") for item in getattr(outer.stmt, "items", ()))
        if casts and outer.stmt in program.training_statements:
            return f"`autocast` on {line_of(outer)} would reuse weights that it has converted without gradients"
    return None


def may_mask_padding(effect: Effect) -> bool:
    if effect.kind != "forward" or not isinstance(call := effect.node, ast.Call):
        return False
    is_spread = any(keyword.arg is None for keyword in call.keywords) or any(
        isinstance(argument, ast.Starred) for argument in call.args
    )
    return is_spread or len(call.args) > 2 or any(is_switched_on(call, mask) for mask in PADDING_MASKS)


def graph_is_unused(evidence: Evidence, name: str, values: Collection[Value]) -> Condition:
    """No code so far takes gradients through any of the values. Raises where the source shows code that needs to."""
    program, later = evidence.program, evidence.program.effects.since(values)
    claim = f"no cell so far takes gradients through {name}"
    if backward := program.backward_of(values):
        if not backward.supposed:
            raise WouldChangeResults(f"{line_of(backward.place, backward.node)} takes gradients through {name}")
        return unless(claim, f"{line_of(backward.place, backward.node)} may do so")
    reads = (effect for effect in program.record.effects if effect.kind == "reads-grad")
    if read := next((read for read in reads if _comes_from(read, values)), None):
        raise WouldChangeResults(f"{line_of(read.place, read.node)} reads a `.grad` of {name}, which needs the graph")
    if question := _asks_about_graph_of(evidence, values):
        line = line_of(question.place, question.node)
        if last_name(question.node) in _NEED_A_GRAPH:
            raise WouldChangeResults(f"`{last_name(question.node)}()` on {line} needs the graph of {name}")
        return change(f"{line} asks about the graph of {name}, and will find none")
    handed_on = next(filter(None, (program.escaped.get(value.origin or value) for value in values)), None)
    if obstacle := unread_code(evidence, later) or described(handed_on or first_of(later, "unknown")):
        return unless(claim, obstacle)
    passes = (effect for effect in later if effect.kind in TAKE_GRADIENTS and not effect.place.scope.supposed)
    lost = next((one_pass for one_pass in passes if not any(root.graph for root in one_pass.targets)), None)
    if lost is None:
        return unless(claim, None)
    return unless(claim, f"the advisor cannot tell what {line_of(lost.place, lost.node)} takes gradients of")


def _comes_from(effect: Effect, values: Collection[Value]) -> bool:
    wanted = {value.origin or value for value in values}
    return any((source.origin or source) in wanted for source in upstream(map(freeze, effect.targets)))


def _asks_about_graph_of(evidence: Evidence, values: Collection[Value]) -> Effect | None:
    """One that would raise an error comes before one that would only get another answer."""
    questions = [
        effect
        for effect in evidence.program.record.effects
        if effect.kind == "grad-mode" and _comes_from(effect, values)
    ]
    return min(questions, key=lambda question: last_name(question.node) not in _NEED_A_GRAPH, default=None)


def keeps_no_gradient(evidence: Evidence, name: str, stored: Collection[Value], filled: Collection[Value]) -> Condition:
    """A detached tensor has no `.grad`. `stored` are all the tensors that would be stored detached.

    `filled` are the containers that a hook fills. The analysis runs hooks last, so it sees no item come out.
    """
    record = evidence.program.record
    reads = [effect for effect in record.effects if effect.kind == "reads-grad"]
    leaves = {tensor for tensor in stored if tensor.op == "leaf"}
    if read := next((read for read in reads if not leaves.isdisjoint(read.targets) or _comes_from(read, filled)), None):
        raise WouldChangeResults(f"{line_of(read.place, read.node)} reads a `.grad` of {name}, which would be lost")
    calls = (call for call in record.calls if call.name == ".retain_grad" and call.receiver)
    retained = (
        (call, tensor) for call in calls if call.receiver for tensor in call.receiver.objects if tensor in stored
    )
    unread = next((call for call, tensor in retained if not any(tensor in read.targets for read in reads)), None)
    obstacle = f"{line_of(unread.place, unread.node)} has called `retain_grad()` on it" if unread else None
    return unless(f"nothing reads a `.grad` of {name}", obstacle)


def no_backward_is_due(name: str, member: Member) -> Condition:
    """For a graph that the source does not show to be inference. The run may show it ready for a backward pass."""
    facts = member.facts
    signs = {
        f"{name} comes from an input that asks for gradients": facts.input_gradients,
        f"{name} is a single number, as a loss is": facts.scalar,
        f"the model behind {name} is in training mode": facts.training,
        f"an optimizer has the weights behind {name}": facts.optimized,
        f"the model behind {name} has hooks, which may wait for gradients": facts.hooked,
    }
    return unless("no `backward()` is to follow", next((sign for sign, is_seen in signs.items() if is_seen), None))


def computed_by(evidence: Evidence, statements: Collection[ast.stmt]) -> list[Value]:
    """All that would lose its graph if the statements ran under `no_grad`."""
    values = (value for its in evidence.program.record.values.values() for value in its)
    computed = (value for value in values if value.graph and value.op in ("data", "forward"))
    return [
        value for value in computed if value.place and any(outer.stmt in statements for outer in value.place.chain())
    ]


def stops_at_state(evidence: Evidence, names: str, own: Backward, states: Collection[Value]) -> Condition:
    """`own` takes gradients with respect to the states, and nothing takes any further back."""
    program = evidence.program
    stores = {store for state in states if state.node for store in program.record.stores[state.node]}
    others = (backward for backward in program.record.backwards if backward.node is not own.node)
    other = next(
        (backward for backward in others if any((x.origin or x) in stores for x in upstream(backward.roots))), None
    )
    claim = f"gradients are taken with respect to {names}, and never go further back"
    if other is not None:
        return change(f"{line_of(other.place, other.node)} no longer takes gradients through earlier steps")
    question = _asks_about_graph_of(evidence, stores)
    if question and last_name(question.node) in ("grad_fn", "is_leaf"):
        return change(f"{line_of(question.place, question.node)} asks about the graph of {names}, and will find none")
    handed_on = first_of(filter(None, map(program.escaped.get, stores)), *LEFT_OPEN)
    later = program.effects.since(stores)
    return unless(claim, unread_code(evidence, later) or described(handed_on or first_of(later, "unknown")))


def only_these_read_gradient(
    evidence: Evidence, name: str, tensor: Value, reads: Collection[ast.expr], later: list[ast.stmt]
) -> Condition:
    """`reads` stand in `later`, and are to get the gradient as it is before those statements."""
    program, claim = evidence.program, f"the same gradient is read, and nothing else reads `{name}.grad`"
    objects = (
        {stored for store in program.record.stores[tensor.node] for stored in store.objects} if tensor.node else set()
    )
    readers = (
        effect
        for effect in program.record.effects
        if effect.kind == "reads-grad" and not objects.isdisjoint(effect.targets)
    )
    last = max((read.lineno for read in reads), default=0)
    adds = first_of(program.effects.of(statement for statement in later if statement.lineno <= last), "backward")
    other = next((reader for reader in readers if reader.node not in reads), None)
    users = (effect for effect in program.effects.since([tensor]) if effect.kind == "step")
    step = next(
        (user for user in users if not objects.isdisjoint(upstream(map(freeze, user.targets), lambda _: True))), None
    )
    if shown := other or adds or step:
        raise WouldChangeResults(f"{line_of(shown.place, shown.node)} needs `{name}.grad` where it is")
    escaped = first_of(filter(None, [program.escaped.get(tensor)]), *LEFT_OPEN)
    hidden = first_of(program.effects.since([tensor]), "unknown") or escaped
    return unless(claim, unread_code(evidence, ()) or described(hidden))


def no_second_derivative(evidence: Evidence) -> Condition:
    """Raises if the source shows one."""
    effects = evidence.program.record.effects
    passes = (
        effect for effect in effects if effect.kind in TAKE_GRADIENTS and is_switched_on(effect.node, "create_graph")
    )
    if found := next(passes, None):
        raise WouldChangeResults(f"{line_of(found.place, found.node)} prepares a gradient of a gradient")
    hidden = first_of(effects, *NOT_FOLLOWED)
    return unless("no cell so far takes a gradient of a gradient", unread_code(evidence, ()) or described(hidden))
