"""Turns a GradientTape around a loop into a tape for each step, where the loss is a sum of the steps' terms."""

from __future__ import annotations

import ast
from collections.abc import Collection
from dataclasses import dataclass, replace

from jupyter_gpumem.advisor.fixes.draft import Draft
from jupyter_gpumem.advisor.flow.values import Place, freeze
from jupyter_gpumem.advisor.source.parsing import parse, split_lines
from jupyter_gpumem.advisor.source.rewrite import CannotRewrite, Rewrite
from jupyter_gpumem.advisor.source.syntax import last_name
from jupyter_gpumem.model.evidence import Code

_LISTS_OF_WEIGHTS = ("trainable_variables", "trainable_weights", "variables", "weights")
_MAKES_A_START = ("constant", "zeros", "list", "float", "len")
_STACKS = ("stack", "convert_to_tensor")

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


@dataclass(frozen=True)
class _Sum:
    """A value that is the sum of the terms times a factor, or the list of the terms."""

    is_list: bool
    factor: str = ""  # such as " / n"
    of_means: bool = False


def move_tape_into_loop(draft: Draft, opened: Place) -> None:
    tape = opened.stmt.items[0].optional_vars if isinstance(opened.stmt, ast.With) else None
    if not isinstance(tape, ast.Name):
        raise CannotRewrite("the tape is not made in its `with` statement")
    variables = {**opened.scope.top.variables, **opened.scope.variables}
    learned = {name for name, value in variables.items() if freeze(value).graph}
    source = _rewritten(opened.code, opened.stmt.lineno, tape.id, learned)
    lines = split_lines(opened.code.text)
    end = len(lines), len(lines[-1].rstrip("\r\n"))
    draft.at(opened).replace((1, 0), end, source.removesuffix("\n").removesuffix("\r"))


def _rewritten(code: Code, line: int, tape: str, learned: Collection[str]) -> str:
    """The source with the `with` statement at `line` inside its loop. `learned` names depend on weights."""
    code = _with_plain_loop(code, line)
    rewrite = Rewrite(code)
    block, siblings = _find(code, line)
    loop = next((it for it in block.body if isinstance(it, (ast.For, ast.While))), None)
    if loop is None or loop.orelse or len(block.items) > 1 or block.body[0].lineno == block.lineno:
        raise CannotRewrite("the tape does not hold one plain loop")
    at = block.body.index(loop)
    if not all(map(_is_a_start, block.body[:at])) or loop.body[0].lineno == loop.lineno:
        raise CannotRewrite("the tape records something before the loop")
    later = siblings[siblings.index(block) + 1 :]
    call, between = _gradient_call(later, tape)
    step, name, term, result = _summed_term(loop, block.body[at + 1 :], call.args[0], learned)
    sources = call.args[1]
    _check_sources(sources, siblings)
    if _stores([loop, *between]) & _names(sources) or _stores(between) & _names(ast.parse("1" + result.factor)):
        raise CannotRewrite("a name changes between the loop and the gradient")
    if any(name in _names(it) for it in loop.body if it is not step and _stores([it]) - {name}) or name in _names(term):
        raise CannotRewrite("the loop uses the running total")

    maker = block.items[0].context_expr
    named_tf = isinstance(maker, ast.Call) and isinstance(maker.func, ast.Attribute)
    tf = ast.unparse(maker.func.value) if named_tf else ""  # type: ignore[attr-defined]
    if not tf.isidentifier() or any(it.arg == "watch_accessed_variables" for it in getattr(maker, "keywords", ())):
        raise CannotRewrite("the tape is not made in its `with` statement")
    add, summed = rewrite.fresh_name("add_gradients"), rewrite.fresh_name("summed")
    target = term.id if isinstance(term, ast.Name) else rewrite.fresh_name("step_loss")

    lines = [it.rstrip("\r\n") for it in split_lines(code.text)]
    outer, inner, body = (lines[it.lineno - 1][: rewrite.start(it)[1]] for it in (block, loop, step))
    if any(it.strip() for it in (outer, inner, body)) or not lines[step.lineno - 1].startswith(body):
        raise CannotRewrite("statements share a line")
    if any(isinstance(it, (ast.Constant, ast.JoinedStr)) and it.lineno != it.end_lineno for it in ast.walk(block)):
        raise CannotRewrite("a string spans several lines")

    def moved(first: int, last: int, old: str, new: str) -> list[str]:
        return [new + it[len(old) :] if it.startswith(old) else it for it in lines[first - 1 : last]]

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
    scaled = f"[g if g is None else {tf}.scalar_mul(1.0{result.factor}, g) for g in {summed}.values()]"
    rewrite.replace(rewrite.start(call), rewrite.end(call), scaled if result.factor else f"list({summed}.values())")
    return rewrite.result()


def _find(code: Code, line: int) -> tuple[ast.With, list[ast.stmt]]:
    parsed = parse(code.text)
    for node in ast.walk(parsed.tree) if parsed else ():
        for _, siblings in ast.iter_fields(node):
            for it in siblings if isinstance(siblings, list) else ():
                if isinstance(it, ast.With) and it.lineno == line:
                    return it, siblings
    raise CannotRewrite("no `with` statement is there")


def _with_plain_loop(code: Code, line: int) -> Code:
    """A comprehension on the tape becomes a loop that fills a list."""
    block = _find(code, line)[0]
    first = next((it for it in block.body if not _is_a_start(it)), None)
    if not isinstance(first, ast.Assign):
        return code
    found = [it for it in ast.walk(first) if isinstance(it, (ast.ListComp, ast.GeneratorExp))]
    if len(found) != 1 or len(found[0].generators) != 1 or found[0].generators[0].ifs:
        return code
    comprehension, source, rewrite = found[0], found[0].generators[0], Rewrite(code)
    parsed, own = parse(code.text), set(ast.walk(comprehension))
    assert parsed is not None
    if any(isinstance(it, ast.Name) and it.id in _names(source.target) for it in set(ast.walk(parsed.tree)) - own):
        raise CannotRewrite("the loop's variable would overwrite another")
    terms = rewrite.fresh_name("step_losses")
    header = f"for {rewrite.text(source.target)} in {rewrite.text(source.iter)}:"
    rewrite.insert_before(first, f"{terms} = []", header, f"\t{terms}.append({rewrite.text(comprehension.elt)})")
    shares_parentheses = isinstance(comprehension, ast.GeneratorExp)
    rewrite.replace(
        rewrite.start(comprehension), rewrite.end(comprehension), f"({terms})" if shares_parentheses else terms
    )
    return replace(code, text=rewrite.result())


def _is_a_start(statement: ast.stmt) -> bool:
    """Such as `total = 0.0`, in which no weight has a part."""
    if not isinstance(statement, ast.Assign):
        return False
    values = statement.value.elts if isinstance(statement.value, ast.Tuple) else [statement.value]
    return all(
        isinstance(it, ast.Constant)
        or (isinstance(it, ast.List) and not it.elts)
        or (isinstance(it, ast.Call) and last_name(it) in _MAKES_A_START and not any(map(_calls, it.args)))
        for it in values
    )


def _gradient_call(later: list[ast.stmt], tape: str) -> tuple[ast.Call, list[ast.stmt]]:
    """The tape's only use, and the statements before it."""
    uses = [(at, it) for at, statement in enumerate(later) for it in ast.walk(statement) if isinstance(it, ast.Call)]
    uses = [(at, it) for at, it in uses if ast.unparse(it.func).startswith(f"{tape}.") and _names(it.func) == {tape}]
    if len(uses) != 1 or last_name(uses[0][1]) != "gradient" or len(uses[0][1].args) != 2 or uses[0][1].keywords:
        raise CannotRewrite("the tape has more uses than one plain gradient")
    return uses[0][1], later[: uses[0][0]]


def _check_sources(sources: ast.expr, siblings: list[ast.stmt]) -> None:
    """The gradient of one variable, or of a dict of them, is not a list."""
    zipped = [it for statement in siblings for it in ast.walk(statement) if isinstance(it, ast.Call)]
    texts = {ast.unparse(argument) for it in zipped if last_name(it) in ("zip", "apply") for argument in it.args}
    if not (isinstance(sources, ast.List) or last_name(sources) in _LISTS_OF_WEIGHTS or ast.unparse(sources) in texts):
        raise CannotRewrite("the sources may not be a list")


def _summed_term(
    loop: ast.For | ast.While, after: list[ast.stmt], root: ast.expr, learned: Collection[str]
) -> tuple[ast.stmt, str, ast.expr, _Sum]:
    """The statement that collects a term, its variable, the term, and how `root` follows from the terms."""
    for step in loop.body:
        match step:
            case ast.AugAssign(ast.Name(name), ast.Add(), term):
                is_list = False
            case ast.Assign([ast.Name(name)], ast.BinOp(ast.Name(same), ast.Add(), term)) if same == name:
                is_list = False
            case ast.Expr(ast.Call(ast.Attribute(ast.Name(name), "append"), [term])):
                is_list = True
            case _:
                continue
        others = [it for it in loop.body if it is not step]
        if (
            isinstance(term, ast.List)
            or name in _stores(others)
            or any(f"{name}." in ast.unparse(it) for it in others if is_list)
        ):
            continue
        known = {name: _Sum(is_list)}
        for statement in after:
            _follow(statement, known, learned)
        if isinstance(root, ast.Name) and (result := known.get(root.id)) and not result.is_list:
            return step, name, term, result
    raise CannotRewrite("the loss is not a sum of the steps' terms")


def _follow(statement: ast.stmt, known: dict[str, _Sum], learned: Collection[str]) -> None:
    match statement:
        case ast.Assign([ast.Name(name)], value):
            found = _linear(value, known, learned)
        case ast.AugAssign(ast.Name(name) as target, operator, value):
            found = _linear(ast.BinOp(target, operator, value), known, learned)
        case _:
            name, found = "", None
    changed = _stores([statement])
    for other, value_of in list(known.items()):
        if other in changed or changed & _names(ast.parse("1" + value_of.factor)):
            del known[other]
    if found and name not in _names(ast.parse("1" + found.factor)):
        known[name] = found


def _linear(node: ast.expr, known: dict[str, _Sum], learned: Collection[str]) -> _Sum | None:
    def is_fixed(factor: ast.expr) -> bool:
        if isinstance(factor, ast.Call) and last_name(factor) == "len":
            return True
        return not _names(factor) & {*known, *learned} and _calls(factor) <= {"len", "float", "cast"}

    def scaled(value: ast.expr, sign: str, factor: ast.expr) -> _Sum | None:
        inner = _linear(value, known, learned)
        if inner is None or inner.is_list or not is_fixed(factor):
            return None
        text = ast.unparse(factor)
        return replace(inner, factor=f"{inner.factor} {sign} {f'({text})' if ' ' in text else text}")

    match node:
        case ast.Name(name):
            return known.get(name)
        case ast.BinOp(left, ast.Div(), right):
            return scaled(left, "/", right)
        case ast.BinOp(left, ast.Mult(), right):
            return scaled(left, "*", right) or scaled(right, "*", left)
        case ast.Call(args=[argument], keywords=[]) if (inner := _linear(argument, known, learned)) and inner.is_list:
            if last_name(node) in _STACKS:
                return inner
            if last_name(node) in ("add_n", "sum", "reduce_sum"):
                return _Sum(False)
            if last_name(node) == "reduce_mean":
                return _Sum(False, f" / len({next(it for it in _names(argument) if it in known)})", of_means=True)
    return None


def _names(node: ast.AST) -> set[str]:
    return {it.id for it in ast.walk(node) if isinstance(it, ast.Name)}


def _calls(node: ast.AST) -> set[str]:
    return {last_name(it) for it in ast.walk(node) if isinstance(it, ast.Call)}


def _stores(statements: list[ast.stmt]) -> set[str]:
    nodes = (it for statement in statements for it in ast.walk(statement))
    return {it.id for it in nodes if isinstance(it, ast.Name) and not isinstance(it.ctx, ast.Load)}
