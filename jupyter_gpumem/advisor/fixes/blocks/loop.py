"""Writes the loop of a plan, with the user's own names, spelling and comments."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from itertools import takewhile

from jupyter_gpumem.advisor.fixes.arguments import replace_node
from jupyter_gpumem.advisor.shapes.blocks import BlockPlan, Piece, filled_diagonal
from jupyter_gpumem.advisor.shapes.following import Visit
from jupyter_gpumem.advisor.shapes.links import (
    UNKNOWN,
    AxisLink,
    ValuesAndIndices,
    array_of,
    is_ellipsis,
    is_new_axis,
    keys_of,
)
from jupyter_gpumem.advisor.source.names import maybe_rebound_by
from jupyter_gpumem.advisor.source.parsing import bare_lines
from jupyter_gpumem.advisor.source.rewrite import CannotRewrite, Position, Rewrite
from jupyter_gpumem.advisor.source.syntax import BINDS_TIGHTLY, PATHS, last_name, nodes_of, root_name, walk
from jupyter_gpumem.model.sizes import MIB

Splice = tuple[Position, Position, str]  # a start, an end, and the text that replaces what is between them

_WORTH_DELETING_BYTES = 64 * MIB


class Loop:
    """`numpy` is the name under which the code has NumPy. `taken` are the names that other cells use."""

    def __init__(self, plan: BlockPlan, rewrite: Rewrite, numpy: str, taken: frozenset[str]) -> None:
        self._plan, self._rewrite, self._numpy, self._taken = plan, rewrite, numpy, taken
        self._lines = bare_lines(rewrite.code.text)
        self._size, self._start, self._stop = map(self._fresh, ("block_size", "start", "stop"))
        if (self._start, self._stop) != ("start", "stop"):
            self._start, self._stop = map(self._fresh, ("block_start", "block_stop"))
        self._prepared = self._name_prepared()
        self._read = {source for piece in plan.pieces for source in piece.reads.values()}
        names = dict.fromkeys(piece.name for piece in plan.pieces if piece.name and piece in self._read)
        self._block_names = {name: self._fresh(f"{name}_block") for name in names}
        kept = (result for result in plan.results if not result.shape_use)
        self._lists = {piece: self._fresh(f"{piece.name}_parts" if piece.name else "parts") for piece in kept}

    def write(self, rows: int, *, is_recomputed: bool, is_function: bool) -> None:
        """With `is_recomputed`, each block is a function under `checkpoint`."""
        statements, rewrite = list(self._plan.region.statements), self._rewrite
        moved = [piece.statement for piece in self._plan.pieces if not piece.is_joined]
        first_result = statements.index(self._plan.results[0].statement)
        just_above = list(takewhile(moved.__contains__, reversed(statements[:first_result])))
        anchor = just_above[-1] if just_above else statements[first_result]
        rewrite.insert_before(anchor, *self._loop_lines(anchor, rows, is_recomputed=is_recomputed))
        for statement in moved:
            rewrite.replace_statement(statement)
            first = statement.lineno - (0 if statement is anchor else len(self._comments_above(statement)))
            self._remove_comments(statement, first)
        for piece in self._plan.results:
            if piece.shape_use:
                replace_node(rewrite, piece.shape_use, self._whole_shape(piece))
            else:
                self._join(piece, is_function=is_function)
        self._rename_in_deletions()

    def example(self, rows: int) -> str:
        """A loop that keeps nothing, for the user to go on with."""
        lines = [f"{self._stop} = {self._start} + {self._size}"]
        for piece in self._plan.pieces:
            if not piece.shape_use:
                lines += self._assignment(piece) if isinstance(piece.node, ast.expr) else self._code(piece)
        lines.append("...  # keep only what you need of this block")
        return "\n".join([*self._preparations(rows), self._header(), *(f"    {line}" for line in lines)])

    def _fresh(self, wish: str) -> str:
        return self._rewrite.fresh_name(wish, self._taken)

    def _name_prepared(self) -> dict[ast.expr, str]:
        """What has to be computed before it can be sliced is computed once, into a new variable."""
        sliced = (visit.node for piece in self._plan.pieces for visit in piece.sliced)
        return {node: self._fresh(f"{root_name(node) or 'all'}_rows") for node in sliced if not self._is_variable(node)}

    def _is_variable(self, node: ast.expr) -> bool:
        """An attribute or an item of a variable counts too, but not a data frame's `values`, which may be a copy."""
        outcome = self._plan.region.outcomes[node]
        return isinstance(node, PATHS) and outcome.is_view and not nodes_of(ast.Call, node)

    def _loop_lines(self, anchor: ast.stmt, rows: int, *, is_recomputed: bool) -> list[str]:
        body = [f"\t{line}" for line in self._body(anchor, returns=is_recomputed)]
        setup = [*self._preparations(rows), *(f"{name} = []" for name in self._lists.values())]
        if not is_recomputed:
            return [*setup, self._header(), *body]
        function, passed = self._fresh("one_block"), ", ".join([self._start, self._size, *self._inputs()])
        (parts,) = self._lists.values()
        call = f"\t{parts}.append(checkpoint({function}, {passed}, use_reentrant=False))"
        return [f"def {function}({passed}):", *body, *setup, self._header(), call]

    def _whole_shape(self, piece: Piece) -> str:
        """The code for the shape of a table that is now made only in blocks."""
        lengths = f"{self._count()}, *{self._block_names[last_name(piece.node)]}.shape[1:]"
        return f"torch.Size([{lengths}])" if piece.array.library == "torch" else f"({lengths})"

    def _preparations(self, rows: int) -> list[str]:
        prepared = (f"{name} = {self._rewrite.text(node)}" for node, name in self._prepared.items())
        return [*prepared, f"{self._size} = {rows}"]

    def _inputs(self) -> list[str]:
        """The variables that a block reads. They are passed to it, since they may change before the backward pass."""
        replaced = set(nodes_of(ast.Name, list(self._prepared)))
        names = list(self._prepared.values())
        for piece in self._plan.pieces:
            for mention in sorted(nodes_of(ast.Name, piece.node), key=self._rewrite.start):
                is_known = self._plan.region.outcomes.get(mention, UNKNOWN).value is not None
                if is_known and mention not in piece.reads and mention not in replaced:
                    names.append(mention.id)
        return list(dict.fromkeys(names))

    def _header(self) -> str:
        return f"for {self._start} in range(0, {self._count()}, {self._size}):"

    def _count(self) -> str:
        node, axis, _ = next(visit for piece in self._plan.pieces for visit in piece.sliced)
        array = array_of(self._plan.region.outcomes[node].value)
        name = self._prepared.get(node) or self._rewrite.text(node)
        return f"len({name})" if axis == 0 and array and not array.is_sparse else f"{name}.shape[{axis}]"

    def _body(self, anchor: ast.stmt, *, returns: bool) -> list[str]:
        lines = [f"{self._stop} = {self._start} + {self._size}"]
        for piece in self._plan.pieces:
            if not piece.is_joined:
                own = self._assignment(piece) if piece.name else self._code(piece)
                own[-1] += self._comment_beside(piece.statement)
                lines += own if piece.statement is anchor else [*self._comments_above(piece.statement), *own]
            if piece not in self._lists:
                continue
            kept = self._kept(piece)
            if piece in self._read:
                lines += self._assignment(piece, kept)
                kept = [self._block_names[piece.name or ""]]
            lines += _between("return ", kept, "") if returns else _between(f"{self._lists[piece]}.append(", kept, ")")
        return lines

    def _assignment(self, piece: Piece, code: list[str] | None = None) -> list[str]:
        name = self._block_names.get(piece.name or "") or self._fresh(f"{piece.name}_block" if piece.name else "block")
        code = code or self._code(piece)
        is_enclosed = len(code) == 1 or _parses("\n".join(code))
        return _between(f"{name} = ", code, "") if is_enclosed else _between(f"{name} = (", code, ")")

    def _kept(self, piece: Piece) -> list[str]:
        code, node = self._code(piece), piece.node
        if piece.total:
            axes = tuple(axis for axis in range(len(piece.array.shape)) if axis != piece.axis)
            along = axes[0] if len(axes) == 1 else axes
            name = last_name(piece.total)
            if piece.array.library == "torch":  # whose `min` would give the indices too
                name = {"min": "amin", "max": "amax"}.get(name, name)
                return _with_method(code, node, f".{name}(dim={along})")
            if piece.total.args:
                return _between(f"{self._rewrite.text(piece.total.func)}(", code, f", axis={along})")
            return _with_method(code, node, f".{name}(axis={along})")
        if self._is_part_of_more(piece):  # it would keep its whole block alive
            return _with_method(code, node, ".clone()" if piece.array.library == "torch" else ".copy()")
        return code

    def _is_part_of_more(self, piece: Piece) -> bool:
        outcomes = self._plan.region.outcomes
        views = list(takewhile(lambda visit: outcomes[visit.node].is_view, piece.visits))
        is_cut = any(isinstance(view.node, ast.Subscript) and not view.is_source for view in views)
        return is_cut or any(
            view.node in piece.reads and piece.reads[view.node].array.bytes > piece.array.bytes for view in views
        )

    def _joined(self, piece: Piece) -> str:
        """The code that joins the blocks' results."""
        parts = self._lists[piece]
        if piece.array.library == "torch":
            function, axis_keyword = "torch.cat", "dim"
        else:
            function, axis_keyword = f"{self._numpy}.concatenate", "axis"
        along = "" if piece.axis == 0 or piece.total else f", {axis_keyword}={piece.axis}"
        if not isinstance(piece.value, ValuesAndIndices):
            return f"{function}({parts}{along})"
        pair = ", ".join(f"{function}([part.{field} for part in {parts}]{along})" for field in ("values", "indices"))
        match piece.statement:
            case ast.Assign([ast.Tuple() | ast.List(), *_], value) if value is piece.node:
                return pair  # it is unpacked at once
        return f"torch.return_types.{piece.value.function}([{pair}])"

    def _join(self, piece: Piece, *, is_function: bool) -> None:
        joined = self._joined(piece)
        assert isinstance(piece.node, ast.expr)
        if piece.total and not piece.total.args and isinstance(piece.total.func, ast.Attribute):
            replace_node(self._rewrite, piece.total, f"{joined}.{piece.total.func.attr}()")  # without its parentheses
        else:
            replace_node(self._rewrite, piece.node, joined)
        if not is_function and isinstance(piece.statement, ast.Assign) and piece.joined.bytes > _WORTH_DELETING_BYTES:
            self._rewrite.insert_after(piece.statement, f"del {self._lists[piece]}")

    def _rename_in_deletions(self) -> None:
        """`del table` now deletes the last block. Above the loop, where there is none yet, it is removed."""
        latest: dict[str, Piece] = {}
        by_statement = {piece.statement: piece for piece in self._plan.pieces if piece.name or not piece.is_joined}
        for statement in self._plan.region.statements:
            if piece := by_statement.get(statement):
                if piece.name:
                    latest[piece.name] = piece
                continue
            rebound = maybe_rebound_by(statement)  # not a comprehension's or a function's own variable
            targets = (node for node in nodes_of(ast.Name, statement) if not isinstance(node.ctx, ast.Load))
            for name in (node for node in targets if node.id in rebound):
                piece = latest.pop(name.id, None)
                if piece and not piece.is_joined and isinstance(name.ctx, ast.Del):
                    if statement.lineno < self._plan.results[0].statement.lineno:
                        self._drop_deletion(statement)
                    else:
                        replace_node(self._rewrite, name, self._block_names[name.id])

    def _drop_deletion(self, statement: ast.stmt) -> None:
        if len(nodes_of(ast.Name, statement)) > 1:
            raise CannotRewrite(f"line {statement.lineno} deletes variables that the loop needs")
        self._rewrite.replace_statement(statement)

    def _code(self, piece: Piece) -> list[str]:
        """Its lines for one block, without the statement's indent."""
        rewrite = self._rewrite
        (first, begin), (last, end) = rewrite.start(piece.node), rewrite.end(piece.node)
        lines = [*self._lines[first - 1 : last - 1], self._lines[last - 1][:end]]
        in_order = sorted(self._splices(piece), key=lambda splice: splice[:2])
        for (line, start), (end_line, stop), text in reversed(in_order):
            joined = lines[line - first][:start] + text + lines[end_line - first][stop:]
            lines[line - first : end_line - first + 1] = [joined]
        indent = self._lines[piece.statement.lineno - 1][: rewrite.start(piece.statement)[1]]
        return [lines[0][begin:], *(line.removeprefix(indent) for line in lines[1:])]

    def _splices(self, piece: Piece) -> Iterator[Splice]:
        outcomes = self._plan.region.outcomes
        links = [link for visit in piece.visits if not visit.is_source and (link := outcomes[visit.node].link)]
        yield from self._read_blocks(piece, links)
        parents = {node.value: node for node in nodes_of(ast.Subscript, piece.node)}
        for visit in piece.sliced:
            yield from self._slice(visit, parents.get(visit.node))
        for link in links:
            yield from self._adapt_call(piece, link)

    def _read_blocks(self, piece: Piece, links: list[AxisLink]) -> Iterator[Splice]:
        """Each mention of an earlier table becomes one of its block."""
        counted = set(walk([link.row_count for link in links if link.row_count]))
        diagonal = filled_diagonal(piece.node.value) if isinstance(piece.node, ast.Expr) else None
        for mention, source in piece.reads.items():
            name = self._block_names[source.name or ""]
            if mention is diagonal:  # a block's part of the diagonal begins further in
                name += f"[:, {self._start}:]" if piece.axis == 0 else f"[{self._start}:]"
            if mention not in counted:
                yield self._rewrite.start(mention), self._rewrite.end(mention), name

    def _adapt_call(self, piece: Piece, link: AxisLink) -> Iterator[Splice]:
        """A count of rows becomes the block's, and a call that pairs a table with itself gets the whole table too."""
        rewrite, table = self._rewrite, next(iter(link.operands))
        if link.row_count:
            if table not in piece.reads:
                raise CannotRewrite(f"line {table.lineno} counts the rows of the whole table")
            length = f"len({self._block_names[last_name(table)]})"
            yield rewrite.start(link.row_count), rewrite.end(link.row_count), length
        if link.is_against_itself:
            if not piece.reads.keys().isdisjoint(ast.walk(table)):
                raise CannotRewrite(f"line {table.lineno} compares the rows of one table with each other")
            yield rewrite.end(table), rewrite.end(table), f", {rewrite.text(table)}"

    def _slice(self, visit: Visit, parent: ast.Subscript | None) -> Iterator[Splice]:
        rewrite, rows = self._rewrite, f"{self._start}:{self._stop}"
        array = array_of(self._plan.region.outcomes[visit.node].value)
        if visit.node in self._prepared:
            yield rewrite.start(visit.node), rewrite.end(visit.node), self._prepared[visit.node]
        keys = list(takewhile(lambda key: not is_ellipsis(key), keys_of(parent))) if parent else []
        keys = [key for key in keys if not is_new_axis(key)]
        if visit.axis < len(keys) and ast.unparse(keys[visit.axis]) == ":":
            yield rewrite.start(keys[visit.axis]), rewrite.end(keys[visit.axis]), rows
            return
        accessor = ".iloc" if array and array.library == "pandas" else ""
        index = f"{accessor}[{':, ' * visit.axis}{rows}]"
        yield rewrite.end(visit.node), rewrite.end(visit.node), index

    def _comment_beside(self, statement: ast.stmt) -> str:
        line, column = self._rewrite.end(statement)
        rest = self._lines[line - 1][column:]
        return rest.rstrip() if rest.strip().startswith("#") else ""

    def _comments_above(self, statement: ast.stmt) -> list[str]:
        above = (line.strip() for line in reversed(self._lines[: statement.lineno - 1]))
        return list(takewhile(lambda line: line.startswith("#"), above))[::-1]

    def _remove_comments(self, statement: ast.stmt, first: int) -> None:
        for line in range(first, statement.lineno):
            self._rewrite.replace((line, 0), (line, len(self._lines[line - 1])), "")
        if self._comment_beside(statement):
            line, column = self._rewrite.end(statement)
            self._rewrite.replace((line, column), (line, len(self._lines[line - 1])), "")


def _between(opening: str, code: list[str], closing: str) -> list[str]:
    lines = [opening + code[0], *code[1:]]
    return [*lines[:-1], lines[-1] + closing]


def _with_method(code: list[str], node: ast.AST, call: str) -> list[str]:
    return _between("", code, call) if isinstance(node, BINDS_TIGHTLY) else _between("(", code, f"){call}")


def _parses(text: str) -> bool:
    try:
        ast.parse(text)
    except SyntaxError:
        return False
    return True
