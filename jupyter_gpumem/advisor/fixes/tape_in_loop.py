"""Turns a GradientTape around a loop into a tape for each step, where the loss is a sum of the steps' terms."""

from __future__ import annotations

import ast
from collections.abc import Collection
from dataclasses import replace

from jupyter_gpumem.advisor.fixes.arguments import replace_node
from jupyter_gpumem.advisor.fixes.draft import Draft
from jupyter_gpumem.advisor.flow.values import Place, freeze
from jupyter_gpumem.advisor.proof.sums import Factor, Sums, Term, Total, term_of
from jupyter_gpumem.advisor.source.parsing import parse, split_lines
from jupyter_gpumem.advisor.source.rewrite import CannotRewrite, Rewrite
from jupyter_gpumem.advisor.source.syntax import assigned_in, called_names, is_call_of, last_name, names_in, nodes_of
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


def move_tape_into_loop(draft: Draft, opened: Place) -> None:
    tape = opened.stmt.items[0].optional_vars if isinstance(opened.stmt, ast.With) else None
    if not isinstance(tape, ast.Name):
        raise CannotRewrite("the tape is not made in its `with` statement")
    variables = {**opened.scope.top.variables, **opened.scope.variables}
    learned = {name for name, value in variables.items() if freeze(value).graph}
    own = {function.name for function in draft.program.record.functions if not function.owner}
    source = _rewritten(opened.code, opened.stmt.lineno, tape.id, learned, own)
    lines = split_lines(opened.code.text)
    end = len(lines), len(lines[-1].rstrip("\r\n"))
    draft.at(opened).replace((1, 0), end, source.removesuffix("\n").removesuffix("\r"))


def _rewritten(code: Code, line: int, tape: str, learned: Collection[str], own: Collection[str]) -> str:
    """The source with the `with` statement at `line` inside its loop.

    `learned` are the names that depend on weights, and `own` those of the user's functions.
    """
    code = _with_plain_loop(code, line)
    rewrite = Rewrite(code)
    block, siblings = _find(code, line)
    loop = next((statement for statement in block.body if isinstance(statement, (ast.For, ast.While))), None)
    if loop is None or loop.orelse or len(block.items) > 1 or block.body[0].lineno == block.lineno:
        raise CannotRewrite("the tape does not hold one plain loop")
    at = block.body.index(loop)
    if not all(map(_is_a_start, block.body[:at])) or loop.body[0].lineno == loop.lineno:
        raise CannotRewrite("the tape records something before the loop")
    later = siblings[siblings.index(block) + 1 :]
    call, between = _gradient_call(later, tape)
    step, (name, term, _), result = _summed_term(loop, block.body[at + 1 :], call.args[0], learned, own)
    sources, factor = call.args[1], _text_of(result.factors)
    _check_sources(sources, siblings)
    if assigned_in([loop, *between]) & names_in(sources) or assigned_in(between) & names_in(
        [factor.number for factor in result.factors]
    ):
        raise CannotRewrite("a name changes between the loop and the gradient")

    maker = block.items[0].context_expr
    named_tf = isinstance(maker, ast.Call) and isinstance(maker.func, ast.Attribute)
    tf = ast.unparse(maker.func.value) if named_tf else ""  # type: ignore[attr-defined]
    if not tf.isidentifier() or any(
        given.arg == "watch_accessed_variables" for given in getattr(maker, "keywords", ())
    ):
        raise CannotRewrite("the tape is not made in its `with` statement")
    add, summed = rewrite.fresh_name("add_gradients"), rewrite.fresh_name("summed")
    target = term.id if isinstance(term, ast.Name) else rewrite.fresh_name("step_loss")

    lines = [line.rstrip("\r\n") for line in split_lines(code.text)]
    outer, inner, body = (
        lines[statement.lineno - 1][: rewrite.start(statement)[1]] for statement in (block, loop, step)
    )
    if any(indent.strip() for indent in (outer, inner, body)) or not lines[step.lineno - 1].startswith(body):
        raise CannotRewrite("statements share a line")
    if any(
        isinstance(node, (ast.Constant, ast.JoinedStr)) and node.lineno != node.end_lineno for node in ast.walk(block)
    ):
        raise CannotRewrite("a string spans several lines")

    def moved(first: int, last: int, old: str, new: str) -> list[str]:
        return [new + line[len(old) :] if line.startswith(old) else line for line in lines[first - 1 : last]]

    header_end = rewrite.end(block.items[0].optional_vars or maker)[0]
    loop_header_end = rewrite.end(loop.iter if isinstance(loop, ast.For) else loop.test)[0]
    (step_last, step_end), loop_last = rewrite.end(step), rewrite.end(loop)[0]
    kept = f"{name}.append({target})" if isinstance(step, ast.Expr) else f"{name} += {target}"
    taken = f"{tf}.reduce_mean({target})" if result.of_means else target
    if result.of_means:  # the mean must be on the tape too
        taken, mean = rewrite.fresh_name("step_mean"), taken
    text = [
        *moved(header_end + 1, loop_header_end, inner, outer),
        *moved(block.lineno, header_end, outer, inner),
        *lines[loop_header_end : step.lineno - 1],
        *([] if isinstance(term, ast.Name) else [f"{body}{target} = {rewrite.text(term)}"]),
        *([f"{body}{taken} = {mean}"] if result.of_means else []),
        f"{inner}{add}({summed}, {tape}.gradient({taken}, {rewrite.text(sources)}))",
        f"{inner}{kept}{lines[step_last - 1][step_end:]}",
        *moved(step_last + 1, loop_last, body, inner),
        *moved(loop_last + 1, rewrite.end(block)[0], inner, outer),
    ]
    rewrite.insert_before(block, *_HELPER.format(add=add, tf=tf).splitlines(), "", f"{summed} = {{}}")
    last = rewrite.end(block)[0]
    newline = "\r\n" if "\r\n" in code.text else "\n"
    rewrite.replace((block.lineno, 0), (last, len(lines[last - 1])), newline.join(text))
    scaled = f"[g if g is None else {tf}.scalar_mul(1.0{factor}, g) for g in {summed}.values()]"
    replace_node(rewrite, call, scaled if factor else f"list({summed}.values())")
    return rewrite.result()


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
    found = [node for node in ast.walk(first) if isinstance(node, (ast.ListComp, ast.GeneratorExp))]
    if len(found) != 1 or len(found[0].generators) != 1 or found[0].generators[0].ifs:
        return code
    comprehension, source, rewrite = found[0], found[0].generators[0], Rewrite(code)
    parsed, own = parse(code.text), set(ast.walk(comprehension))
    assert parsed is not None
    if any(
        isinstance(node, ast.Name) and node.id in names_in(source.target) for node in set(ast.walk(parsed.tree)) - own
    ):
        raise CannotRewrite("the loop's variable would overwrite another")
    terms = rewrite.fresh_name("step_losses")
    header = f"for {rewrite.text(source.target)} in {rewrite.text(source.iter)}:"
    rewrite.insert_before(first, f"{terms} = []", header, f"\t{terms}.append({rewrite.text(comprehension.elt)})")
    shares_parentheses = isinstance(comprehension, ast.GeneratorExp)
    replace_node(rewrite, comprehension, f"({terms})" if shares_parentheses else terms)
    return replace(code, text=rewrite.result())


def _is_a_start(statement: ast.stmt) -> bool:
    """Such as `total = 0.0`, in which no weight has a part."""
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
        (at, node) for at, statement in enumerate(later) for node in ast.walk(statement) if isinstance(node, ast.Call)
    ]
    uses = [
        (at, call)
        for at, call in uses
        if ast.unparse(call.func).startswith(f"{tape}.") and names_in(call.func) == {tape}
    ]
    if len(uses) != 1 or last_name(uses[0][1]) != "gradient" or len(uses[0][1].args) != 2 or uses[0][1].keywords:
        raise CannotRewrite("the tape has more uses than one plain gradient")
    return uses[0][1], later[: uses[0][0]]


def _check_sources(sources: ast.expr, siblings: list[ast.stmt]) -> None:
    """The gradient of one variable, or of a dict of them, is not a list."""
    zipped = nodes_of(ast.Call, siblings)
    texts = {ast.unparse(argument) for call in zipped if last_name(call) in ("zip", "apply") for argument in call.args}
    if not (isinstance(sources, ast.List) or last_name(sources) in _LISTS_OF_WEIGHTS or ast.unparse(sources) in texts):
        raise CannotRewrite("the sources may not be a list")


def _summed_term(
    loop: ast.For | ast.While, after: list[ast.stmt], root: ast.expr, learned: Collection[str], own: Collection[str]
) -> tuple[ast.stmt, Term, Total]:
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
