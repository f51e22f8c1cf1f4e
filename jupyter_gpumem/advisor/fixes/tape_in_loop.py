"""Turns a GradientTape around a loop into a tape for each step, where the loss is a sum of the steps' terms."""

from __future__ import annotations

import ast
from collections.abc import Collection
from dataclasses import dataclass, replace

from jupyter_gpumem.advisor.fixes.arguments import replace_node
from jupyter_gpumem.advisor.fixes.draft import Draft
from jupyter_gpumem.advisor.flow.values import Place, freeze
from jupyter_gpumem.advisor.proof.sums import Factor, ScaledSum, Sums, Term, term_of
from jupyter_gpumem.advisor.source.parsing import bare_lines, parse
from jupyter_gpumem.advisor.source.rewrite import CannotRewrite, Rewrite
from jupyter_gpumem.advisor.source.syntax import (
    assigned_in,
    called_names,
    is_call_of,
    keyword,
    last_name,
    names_in,
    nodes_of,
)
from jupyter_gpumem.model.evidence import Code

_LISTS_OF_WEIGHTS = ("trainable_variables", "trainable_weights", "variables", "weights")
_MAKES_A_START = ("constant", "zeros", "list", "float", "len")

# An embedding's gradient stays sparse, as on one tape: made dense, it gives other updates in Keras's Adam.
_HELPER = """\
def {add}(summed, gradients):
\tfor at, new in enumerate(gradients):
\t\told = summed.get(at)
\t\tif old is None or new is None:
\t\t\tsummed[at] = new if old is None else old
\t\telif isinstance(old, {tf}.IndexedSlices) and isinstance(new, {tf}.IndexedSlices):
\t\t\tvalues, indices = {tf}.concat([old.values, new.values], 0), {tf}.concat([old.indices, new.indices], 0)
\t\t\tsummed[at] = {tf}.IndexedSlices(values, indices, old.dense_shape)
\t\telse:
\t\t\tsummed[at] = {tf}.add(old, new)
"""


@dataclass(frozen=True, kw_only=True)
class _TapeLayout:
    """The parts of the user's code that the rewrite moves or changes."""

    tape: str
    block: ast.With
    loop: ast.For | ast.While
    step: ast.stmt  # collects a term
    term: Term
    total: ScaledSum  # how the loss follows from the terms
    gradient: ast.Call


def move_tape_into_loop(draft: Draft, opened: Place) -> None:
    tape = opened.stmt.items[0].optional_vars if isinstance(opened.stmt, ast.With) else None
    if not isinstance(tape, ast.Name):
        raise CannotRewrite("the tape is not made in its `with` statement")
    variables = {**opened.scope.top.variables, **opened.scope.variables}
    learned = {name for name, value in variables.items() if freeze(value).graph}
    own = {function.name for function in draft.program.record.functions if not function.owner}
    source = _rewritten(opened.code, opened.stmt.lineno, tape.id, learned, own)
    lines = bare_lines(opened.code.text)
    end = len(lines), len(lines[-1])
    draft.at(opened).replace((1, 0), end, source.removesuffix("\n").removesuffix("\r"))


def _rewritten(code: Code, line: int, tape: str, learned: Collection[str], own: Collection[str]) -> str:
    """The source with the `with` statement at `line` inside its loop.

    `learned` are the names that depend on weights, and `own` those of the user's functions.
    """
    code = _with_plain_loop(code, line)
    rewrite = Rewrite(code)
    layout = _layout(code, line, tape, learned, own)
    block, tf = layout.block, _tensorflow_name(layout.block)
    add, summed = rewrite.fresh_name("add_gradients"), rewrite.fresh_name("summed")
    swapped = _loop_around_tape(rewrite, layout, tf, add, summed)
    rewrite.insert_before(block, *_HELPER.format(add=add, tf=tf).splitlines(), "", f"{summed} = {{}}")
    last = rewrite.end(block)[0]
    newline = "\r\n" if "\r\n" in code.text else "\n"
    rewrite.replace((block.lineno, 0), (last, len(bare_lines(code.text)[last - 1])), newline.join(swapped))
    if factor := _text_of(layout.total.factors):
        gradients = f"[g if g is None else {tf}.scalar_mul(1.0{factor}, g) for g in {summed}.values()]"
    else:
        gradients = f"list({summed}.values())"
    replace_node(rewrite, layout.gradient, gradients)
    return rewrite.result()


def _layout(code: Code, line: int, tape: str, learned: Collection[str], own: Collection[str]) -> _TapeLayout:
    block, siblings = _find(code, line)
    loop = next((statement for statement in block.body if isinstance(statement, (ast.For, ast.While))), None)
    if loop is None or loop.orelse or len(block.items) > 1 or block.body[0].lineno == block.lineno:
        raise CannotRewrite("the tape does not hold one plain loop")
    position = block.body.index(loop)
    if not all(map(_is_a_start, block.body[:position])) or loop.body[0].lineno == loop.lineno:
        raise CannotRewrite("the tape records something before the loop")
    gradient, between = _gradient_call(siblings[siblings.index(block) + 1 :], tape)
    loss, sources = gradient.args
    step, term, total = _summed_term(loop, block.body[position + 1 :], loss, learned, own)
    _check_sources(sources, siblings)
    sources_change = assigned_in([loop, *between]) & names_in(sources)
    factors_change = assigned_in(between) & names_in([factor.number for factor in total.factors])
    if sources_change or factors_change:
        raise CannotRewrite("a name changes between the loop and the gradient")
    return _TapeLayout(tape=tape, block=block, loop=loop, step=step, term=term, total=total, gradient=gradient)


def _tensorflow_name(block: ast.With) -> str:
    """`tf` for `with tf.GradientTape() as tape`."""
    maker = block.items[0].context_expr
    if isinstance(maker, ast.Call) and isinstance(maker.func, ast.Attribute):
        name = ast.unparse(maker.func.value)
        if name.isidentifier() and keyword(maker, "watch_accessed_variables") is None:
            return name
    raise CannotRewrite("the tape is not made in its `with` statement")


def _loop_around_tape(rewrite: Rewrite, layout: _TapeLayout, tf: str, add: str, summed: str) -> list[str]:
    """The lines that replace the `with` statement. The two headers swap places, and each step adds its gradient."""
    block, loop, step, term = layout.block, layout.loop, layout.step, layout.term.expression
    step_loss = term.id if isinstance(term, ast.Name) else rewrite.fresh_name("step_loss")
    lines = bare_lines(rewrite.code.text)
    outer, inner, body = _indents(rewrite, layout, lines)

    def moved(first: int, last: int, old: str, new: str) -> list[str]:
        return [new + line[len(old) :] if line.startswith(old) else line for line in lines[first - 1 : last]]

    with_header_end = rewrite.end(block.items[0].optional_vars or block.items[0].context_expr)[0]
    loop_header_end = rewrite.end(loop.iter if isinstance(loop, ast.For) else loop.test)[0]
    text = [
        *moved(with_header_end + 1, loop_header_end, inner, outer),
        *moved(block.lineno, with_header_end, outer, inner),
        *lines[loop_header_end : step.lineno - 1],
    ]
    if not isinstance(term, ast.Name):
        text.append(f"{body}{step_loss} = {rewrite.text(term)}")
    differentiated = step_loss
    if layout.total.of_means:  # the mean must be on the tape too
        differentiated = rewrite.fresh_name("step_mean")
        text.append(f"{body}{differentiated} = {tf}.reduce_mean({step_loss})")

    sources, total = rewrite.text(layout.gradient.args[1]), layout.term.total
    collect = f"{total}.append({step_loss})" if isinstance(step, ast.Expr) else f"{total} += {step_loss}"
    (step_last, step_end), loop_last = rewrite.end(step), rewrite.end(loop)[0]
    return [
        *text,
        f"{inner}{add}({summed}, {layout.tape}.gradient({differentiated}, {sources}))",
        f"{inner}{collect}{lines[step_last - 1][step_end:]}",
        *moved(step_last + 1, loop_last, body, inner),
        *moved(loop_last + 1, rewrite.end(block)[0], inner, outer),
    ]


def _indents(rewrite: Rewrite, layout: _TapeLayout, lines: list[str]) -> list[str]:
    """Those of the `with` statement, the loop and the loop's body. Raises unless lines can move between them."""
    statements = (layout.block, layout.loop, layout.step)
    indents = [lines[statement.lineno - 1][: rewrite.start(statement)[1]] for statement in statements]
    if any(indent.strip() for indent in indents):
        raise CannotRewrite("statements share a line")
    for node in ast.walk(layout.block):
        if isinstance(node, (ast.Constant, ast.JoinedStr)) and node.lineno != node.end_lineno:
            raise CannotRewrite("a string spans several lines")
    return indents


def _find(code: Code, line: int) -> tuple[ast.With, list[ast.stmt]]:
    parsed = parse(code.text)
    for node in ast.walk(parsed.tree) if parsed else ():
        for _, siblings in ast.iter_fields(node):
            for sibling in siblings if isinstance(siblings, list) else ():
                if isinstance(sibling, ast.With) and sibling.lineno == line:
                    return sibling, siblings
    raise CannotRewrite("no `with` statement is there")


def _with_plain_loop(code: Code, line: int) -> Code:
    """A comprehension on the tape becomes a loop that fills a list."""
    block = _find(code, line)[0]
    first = next((statement for statement in block.body if not _is_a_start(statement)), None)
    if not isinstance(first, ast.Assign):
        return code
    comprehensions = [node for node in ast.walk(first) if isinstance(node, (ast.ListComp, ast.GeneratorExp))]
    if len(comprehensions) != 1:
        return code
    comprehension, source = comprehensions[0], comprehensions[0].generators[0]
    if len(comprehension.generators) != 1 or source.ifs:
        return code
    rewrite, parsed = Rewrite(code), parse(code.text)
    assert parsed is not None
    names_elsewhere = set(nodes_of(ast.Name, parsed.tree)) - set(nodes_of(ast.Name, comprehension))
    if names_in(source.target) & {name.id for name in names_elsewhere}:
        raise CannotRewrite("the loop's variable would overwrite another")
    terms = rewrite.fresh_name("step_losses")
    header = f"for {rewrite.text(source.target)} in {rewrite.text(source.iter)}:"
    rewrite.insert_before(first, f"{terms} = []", header, f"\t{terms}.append({rewrite.text(comprehension.elt)})")
    shares_parentheses = isinstance(comprehension, ast.GeneratorExp)
    replace_node(rewrite, comprehension, f"({terms})" if shares_parentheses else terms)
    return replace(code, text=rewrite.result())


def _is_a_start(statement: ast.stmt) -> bool:
    """Whether it only sets a start value, such as `total = 0.0`, in which no weight has a part."""
    if not isinstance(statement, ast.Assign):
        return False
    values = statement.value.elts if isinstance(statement.value, ast.Tuple) else [statement.value]
    return all(
        isinstance(value, ast.Constant)
        or (isinstance(value, ast.List) and not value.elts)
        or (is_call_of(value, *_MAKES_A_START) and len(nodes_of(ast.Call, value)) == 1)
        for value in values
    )


def _gradient_call(later: list[ast.stmt], tape: str) -> tuple[ast.Call, list[ast.stmt]]:
    """The tape's only use, and the statements before it."""
    uses = [
        (position, call)
        for position, statement in enumerate(later)
        for call in nodes_of(ast.Call, statement)
        if ast.unparse(call.func).startswith(f"{tape}.") and names_in(call.func) == {tape}
    ]
    match uses:
        case [(position, ast.Call(args=[_, _], keywords=[]) as call)] if last_name(call) == "gradient":
            return call, later[:position]
    raise CannotRewrite("the tape has more uses than one plain gradient")


def _check_sources(sources: ast.expr, siblings: list[ast.stmt]) -> None:
    """The gradient of one variable, or of a dict of them, is not a list."""
    takers = [call for call in nodes_of(ast.Call, siblings) if is_call_of(call, "zip", "apply")]
    lists = {ast.unparse(argument) for call in takers for argument in call.args}
    if not (isinstance(sources, ast.List) or last_name(sources) in _LISTS_OF_WEIGHTS or ast.unparse(sources) in lists):
        raise CannotRewrite("the sources may not be a list")


def _summed_term(
    loop: ast.For | ast.While, after: list[ast.stmt], root: ast.expr, learned: Collection[str], own: Collection[str]
) -> tuple[ast.stmt, Term, ScaledSum]:
    """The statement that collects a term, the term, and how `root` follows from the terms."""

    def is_number(factor: ast.expr) -> bool:
        return names_in(factor).isdisjoint(learned) and called_names(factor) <= {"len", "float", "cast"}

    for step in loop.body:
        if (term := term_of(step)) is None or not term.total.isidentifier() or not isinstance(root, ast.Name):
            continue
        others = [
            statement
            for statement in loop.body
            if statement is not step and (assigned_in(statement) or f"{term.total}." in ast.unparse(statement))
        ]
        if term.total not in names_in(others) and (total := Sums(term, is_number, own).after(after, root)):
            return step, term, total
    raise CannotRewrite("the loss is not a plain sum of the steps' terms")


def _text_of(factors: tuple[Factor, ...]) -> str:
    numbers = ((factor.sign, ast.unparse(factor.number)) for factor in factors)
    return "".join(f" {sign} ({number})" if " " in number else f" {sign} {number}" for sign, number in numbers)
