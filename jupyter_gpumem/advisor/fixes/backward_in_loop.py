"""Moves backward into the loop. That is exact only for a loss that is a sum, so this refuses any other."""

from __future__ import annotations

import ast
from dataclasses import dataclass

from jupyter_gpumem.advisor.fixes.draft import Draft
from jupyter_gpumem.advisor.flow.fills import Keep
from jupyter_gpumem.advisor.flow.program import Program
from jupyter_gpumem.advisor.flow.values import Backward, Forward, GraphLeaf, Place, freeze, upstream
from jupyter_gpumem.advisor.proof.early_backward import (
    nothing_else_sees_gradients,
    other_backward_through,
    skips_backward,
    touches_gradients,
    uses_last_gradients,
)
from jupyter_gpumem.advisor.proof.obstacles import WouldChangeResults, changes_to, line_of
from jupyter_gpumem.advisor.proof.sums import Factor, Sums, Term, term_of
from jupyter_gpumem.advisor.source.rewrite import CannotRewrite, Rewrite
from jupyter_gpumem.advisor.source.syntax import assigned_in, called_names, method_statement, nodes_of, paths_in, walk
from jupyter_gpumem.model.holdings import GraphFacts


@dataclass(kw_only=True)
class _StepLayout:
    """The statements of one optimizer step."""

    loop: ast.For | ast.While
    keep: ast.stmt  # adds a term to the sum
    backward: ast.stmt
    before: list[ast.stmt]  # those above the loop, in its block
    between: list[ast.stmt]  # from the end of the sum to backward
    after: list[ast.stmt]  # those below backward, in its block
    window: ast.If | None = None  # the `if` that takes a step every so many items
    guard: ast.If | None = None  # the `if` after the loop that decides whether to train at all

    @property
    def each_turn(self) -> list[ast.stmt]:
        return [statement for statement in self.loop.body if statement is not self.window]

    @property
    def on_the_way(self) -> list[ast.stmt]:
        """All that runs from the first term to backward."""
        return self.each_turn + self.between

    @property
    def clears(self) -> list[ast.stmt]:
        return [statement for statement in self.between if method_statement(statement, "zero_grad")]


def move_backward_into_loop(draft: Draft, keep: Keep, backward: Backward, facts: GraphFacts) -> None:
    if facts.shared_start or not facts.is_sum:
        raise CannotRewrite("the graph shows that the loss is not a plain sum of separate terms")
    layout, program = _layout(keep, backward), draft.program
    if (term := term_of(layout.keep)) is None or (term.is_list and not facts.scalar):
        raise CannotRewrite(f"{line_of(keep.place)} does not add one number to a sum")
    _require_only_these_terms(program, term, backward)
    _require_terms_unchanged(program, layout, keep, term)
    if term.is_list:
        _require_plain_list(program, keep, term)
    later = [statement for statement in layout.on_the_way if statement.lineno > layout.keep.lineno]
    if obstacle := touches_gradients(draft.evidence, layout.on_the_way, later, set(walk(layout.clears))):
        raise CannotRewrite(obstacle)
    _require_one_backward_for_each_term(draft, layout, keep, backward)
    draft.conditions += nothing_else_sees_gradients(draft.evidence, layout.on_the_way)
    factors = _factors(program, layout, term)
    late = [factor for factor in factors if _is_known_late(program, layout, keep, term, factor)]
    if late and _has_gradients_outside_weights(program, facts):
        raise WouldChangeResults(
            "a factor is known only after the loop, and cannot reach gradients outside the weights"
        )
    _require_guard_known_early(program, layout, keep)

    rewrite = draft.at(keep.place)
    scale = "".join(f" {factor.sign} {rewrite.operand(factor.number)}" for factor in factors if factor not in late)
    _backward_each_term(rewrite, layout, term, scale, keep)
    rewrite.replace_statement(layout.backward, *_scale_gradients(draft, layout, late, keep))
    _clear_gradients_in_time(rewrite, layout, term.total)


def _is_known_late(program: Program, layout: _StepLayout, keep: Keep, term: Term, factor: Factor) -> bool:
    """Whether the factor is known only after the loop, as a running count of tokens or `len(losses)` is."""
    return _changes(program, layout, keep, factor.number) is not None or term.total in paths_in(factor.number)


def _has_gradients_outside_weights(program: Program, facts: GraphFacts) -> bool:
    return bool(facts.input_gradients) or any(call.name == ".retain_grad" for call in program.record.calls)


def _require_guard_known_early(program: Program, layout: _StepLayout, keep: Keep) -> None:
    if layout.guard and (nodes_of(ast.Call, layout.guard.test) or _changes(program, layout, keep, layout.guard.test)):
        raise CannotRewrite("it is not known before the loop whether backward will run")


def _require_one_backward_for_each_term(draft: Draft, layout: _StepLayout, keep: Keep, backward: Backward) -> None:
    assert keep.turn is not None
    evidence = draft.evidence
    obstacle = skips_backward(evidence, keep.turn.place, layout.on_the_way)
    if obstacle := obstacle or other_backward_through(evidence, backward, keep.stores):
        raise WouldChangeResults(obstacle)
    if layout.window is None:
        return
    if layout.clears and (obstacle := uses_last_gradients(evidence, backward, layout.window)):
        raise WouldChangeResults(obstacle)
    term = term_of(layout.keep)
    if term and term.total not in assigned_in(layout.before) and keep.turn.place.turns:
        raise CannotRewrite("a window may go on from one run of the loop to the next")


def _backward_each_term(rewrite: Rewrite, layout: _StepLayout, term: Term, scale: str, keep: Keep) -> None:
    total, node = term.total, term.expression
    name = node.id if isinstance(node, ast.Name) else rewrite.fresh_name("part", keep.place.scope.top.variables)
    lines = _guarded(rewrite, layout, f"({name}{scale}).backward()" if scale else f"{name}.backward()")
    if isinstance(node, ast.Name):
        rewrite.insert_before(layout.keep, *lines)
        rewrite.call_method(node, ".detach()")
        return
    needs_parentheses = rewrite.start(node)[0] != rewrite.end(node)[0] and not isinstance(node, ast.Call)
    opening, closing = ("(", ")") if needs_parentheses else ("", "")
    rewrite.replace(rewrite.start(layout.keep), rewrite.start(node), f"{name} = {opening}")
    rewrite.replace(rewrite.end(node), rewrite.end(layout.keep), closing)
    if isinstance(layout.keep, ast.Assign):
        add = f"{total} = {total} + {name}.detach()"
    elif term.is_list:
        add = f"{total}.append({name}.detach())"
    else:
        add = f"{total} += {name}.detach()"
    rewrite.insert_after(layout.keep, *lines, add)


def _guarded(rewrite: Rewrite, layout: _StepLayout, line: str) -> list[str]:
    return [f"if {rewrite.text(layout.guard.test)}:", f"\t{line}"] if layout.guard else [line]


def _layout(keep: Keep, backward: Backward) -> _StepLayout:
    turn, statement = keep.turn, backward.place.stmt
    if turn is None or not isinstance(turn.loop, (ast.For, ast.While)) or turn.loop.orelse:
        raise CannotRewrite("there is no loop statement")
    if not keep.place.scope.calls == turn.place.scope.calls == backward.place.scope.calls:
        raise CannotRewrite("the sum and backward are in different functions")
    loop, loop_block, block = turn.loop, turn.place.block, backward.place.block
    loop_at, backward_at = loop_block.index(loop), block.index(statement)
    around = backward.place.outer.stmt if backward.place.outer else None
    layout = _StepLayout(
        loop=loop,
        keep=keep.place.stmt,
        backward=statement,
        before=loop_block[:loop_at],
        between=block[:backward_at],
        after=block[backward_at + 1 :],
    )
    if block is loop_block and backward_at > loop_at:
        layout.between = block[loop_at + 1 : backward_at]
    elif (
        not isinstance(around, ast.If) or block is not around.body or around not in (*loop.body, *loop_block[loop_at:])
    ):
        raise CannotRewrite("backward is neither after the loop nor at the end of a window")
    elif around in loop.body and not around.orelse:
        layout.window = around
    elif around in loop_block:
        layout.guard, layout.between = around, loop_block[loop_at + 1 : loop_block.index(around)] + layout.between
    else:
        raise CannotRewrite("a window has two ways to end")
    exits = (ast.Continue, ast.Return, ast.Break, ast.Raise)
    if any(isinstance(node, exits) for node in walk(layout.between)) or nodes_of(ast.Return, loop):
        raise CannotRewrite("backward may be skipped after terms have been added")
    return layout


def _changes(program: Program, layout: _StepLayout, keep: Keep, read: ast.expr) -> Place | None:
    """Where something that is read changes, from the first term to backward."""
    statements = set(layout.on_the_way)

    def is_on_the_way(place: Place) -> bool:
        return place.stmt is layout.loop or any(enclosing.stmt in statements for enclosing in place.chain())

    return next(changes_to(program, keep.place.scope, read, is_on_the_way), None)


def _require_only_these_terms(program: Program, term: Term, backward: Backward) -> None:
    values = program.record.values[term.expression]
    tensors = (tensor for value in values for tensor in value.objects)
    if not all(tensor.graph or (tensor.place and tensor.place.no_grad) for tensor in tensors):
        raise CannotRewrite("a term may be a constant, which has no backward pass")
    terms = {value.origin or value for value in values}
    # Anything that joins the sum by another statement, or that it starts from, would lose its gradient.
    rest = upstream(backward.roots, lambda source: source.graph and (source.origin or source) not in terms)
    if any(isinstance(source, (Forward, GraphLeaf)) for source in rest):
        raise CannotRewrite("the sum has other terms")


def _require_terms_unchanged(program: Program, layout: _StepLayout, keep: Keep, term: Term) -> None:
    each_turn = layout.each_turn
    accumulator = next(node for node in nodes_of(ast.expr, layout.keep) if ast.unparse(node) == term.total)

    def is_elsewhere_in_loop(place: Place) -> bool:
        return place.stmt is not layout.keep and any(enclosing.stmt in each_turn for enclosing in place.chain())

    if changed := next(changes_to(program, keep.place.scope, accumulator, is_elsewhere_in_loop), None):
        raise CannotRewrite(f"{line_of(changed)} changes the sum too")
    for effect in program.effects.of(layout.between):
        is_write = effect.kind == "write" and effect.node not in layout.between
        if is_write and any(freeze(target).graph for target in effect.targets):
            raise CannotRewrite(f"{line_of(effect.place, effect.node)} changes the terms before backward")


def _require_plain_list(program: Program, keep: Keep, term: Term) -> None:
    receivers = (call.receiver for call in program.record.calls if call.node is keep.node and call.receiver)
    containers = (container for receiver in receivers for container in receiver.objects)
    if not all(container.node and ast.unparse(container.node) in ("[]", "list()") for container in containers):
        raise CannotRewrite(f"`{term.total}` is not a plain list, and may drop terms")


def _factors(program: Program, layout: _StepLayout, term: Term) -> tuple[Factor, ...]:
    """The numbers by which the sum is scaled on its way to backward. Raises unless that is all that happens to it."""

    def is_number(node: ast.expr) -> bool:
        is_pure = all(
            effect.kind == "callback" for effect in program.record.effects if effect.node in nodes_of(ast.Call, node)
        )
        return is_pure and not any(freeze(value).graph for value in program.record.values[node])

    sums = Sums(term, is_number, {function.name for function in program.record.functions if not function.owner})
    match layout.backward:
        case ast.Expr(ast.Call(ast.Attribute(loss, "backward"), [], [])) if total := sums.after(layout.between, loss):
            return total.factors
        case ast.Expr(ast.Call(ast.Attribute(_, "backward"), arguments, keywords)) if arguments or keywords:
            raise CannotRewrite("the arguments of `backward()` may not hold for each term by itself")
    raise CannotRewrite("the loss is not a sum of the terms")


def _scale_gradients(draft: Draft, layout: _StepLayout, late: list[Factor], keep: Keep) -> list[str]:
    """A divisor that is known only at the end, such as a count of tokens, is applied to the gradients."""
    if not late:
        return []
    optimizers = _optimizers(draft.program, layout)
    starts_clean = _starts_without_gradients(draft.program, layout, keep)
    if len(optimizers) != 1 or not starts_clean:
        raise CannotRewrite("it is not clear which gradients belong to this step")
    rewrite, taken = draft.at(keep.place), keep.place.scope.top.variables
    group, weight = rewrite.fresh_name("group", taken), rewrite.fresh_name("weight", taken)
    return [
        f"for {group} in {ast.unparse(optimizers[0])}.param_groups:",
        f'\tfor {weight} in {group}["params"]:',
        f"\t\tif {weight}.grad is not None:",
        *(f"\t\t\t{weight}.grad {factor.sign}= {ast.unparse(factor.number)}" for factor in late),
    ]


def _optimizers(program: Program, layout: _StepLayout) -> list[ast.expr]:
    """Those whose `step()` is called after backward."""
    owners = (method_statement(statement, "step") for statement in layout.after)
    return [owner for owner in owners if owner and not _is_scheduler(program, owner)]


def _is_scheduler(program: Program, node: ast.expr) -> bool:
    makers = (target.maker for value in program.record.values[node] for target in value.objects)
    return any(".lr_scheduler." in maker or maker.startswith("transformers.get_") for maker in makers)


def _starts_without_gradients(program: Program, layout: _StepLayout, keep: Keep) -> bool:
    """Whether the weights have no gradients from an earlier backward pass when the first term is added."""
    record, cell = program.record, keep.place.top.code
    first_term = min(store.after for store in record.stores[keep.node] if store.place and store.place.top.code is cell)
    earlier = reversed(record.effects[:first_term])
    latest = next((effect.kind for effect in earlier if effect.kind in ("backward", "clears-grad")), None)
    if layout.clears:
        return True
    return latest != "backward" and "zero_grad" in called_names([*layout.before, *layout.after])


def _clear_gradients_in_time(rewrite: Rewrite, layout: _StepLayout, total: str) -> None:
    """Gradients now arrive during the loop, so `zero_grad` must come before it."""
    clears = layout.clears
    for statement in clears:
        line = rewrite.text(statement)
        is_guarded = layout.guard is not None and statement in layout.guard.body
        rewrite.insert_before(layout.loop, *(_guarded(rewrite, layout, line) if is_guarded else [line]))
        rewrite.replace_statement(statement)
    if layout.window is None:
        return
    if clears:
        rewrite.insert_after(layout.window.body[-1], *map(rewrite.text, clears))
    is_reset = total in assigned_in(layout.after) or any(method_statement(later, "clear") for later in layout.after)
    if not is_reset:
        raise CannotRewrite("the sum goes on from one window to the next")
    # The terms of a last, incomplete window were thrown away with the accumulator. Their gradients must go too.
    clears = clears or [statement for statement in layout.after if method_statement(statement, "zero_grad")]
    if not clears:
        raise CannotRewrite("gradients are not cleared in the window")
    rewrite.insert_after(layout.loop, *(f"{rewrite.text(clear)}  # drop an incomplete window" for clear in clears))
