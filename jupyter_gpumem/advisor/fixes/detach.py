"""Cuts a value from its graph at the point where it is kept."""

from __future__ import annotations

import ast

from jupyter_gpumem.advisor.analyses.graph_cases import Member
from jupyter_gpumem.advisor.fixes.draft import Draft
from jupyter_gpumem.advisor.flow.fills import Keep, repeated_stores
from jupyter_gpumem.advisor.flow.program import Program
from jupyter_gpumem.advisor.flow.values import Place, Value, freeze, thawed, upstream
from jupyter_gpumem.advisor.proof.conditions import change, offer
from jupyter_gpumem.advisor.proof.copies import nothing_writes_to
from jupyter_gpumem.advisor.proof.gradients import graph_is_unused, keeps_no_gradient
from jupyter_gpumem.advisor.proof.obstacles import WouldChangeResults, line_of
from jupyter_gpumem.advisor.source.rewrite import CannotRewrite
from jupyter_gpumem.advisor.source.syntax import PATHS, arguments_of, first_target, paths_in
from jupyter_gpumem.model.report import Fix
from jupyter_gpumem.model.sizes import MIB


def first_keeps(program: Program, member: Member) -> list[Keep]:
    """Where the graphs begin to pile up: the running sum of an epoch, and not the list of those sums."""
    trace = member.trace
    if trace is None:
        return []
    repeated = repeated_stores(trace.values)
    outer = {keep.node for keep in member.keeps}
    inner = {
        keep: None
        for keep in repeated.values()
        if keep.node not in outer
        and keep.turn
        and _collects(keep.node)
        and program.backwards_in(keep.turn.loop)
        and not program.backward_of(keep.stores)
    }
    cut = {store for keep in inner for store in keep.stores}
    rest = upstream([trace.start], lambda source: trace.follow(source) and source not in cut)
    return list(inner) if inner and not any(source.op in ("forward", "leaf") for source in rest) else member.keeps


def _collects(node: ast.AST) -> bool:
    if isinstance(node, ast.Assign):
        return first_target(node) in paths_in(node.value)
    return isinstance(node, (ast.AugAssign, ast.Call))


def detach_where_kept(draft: Draft, members: list[Member], name: str) -> list[int]:
    """`name` is the holder. Gives the holdings whose values the edit detaches."""
    detacher = _Detacher(draft)
    for member in members:
        if member.keeps:
            detacher.cut(member)
    draft.conditions.append(graph_is_unused(draft.evidence, name, detacher.stores))
    by_hooks = (
        member.trace for member in members if member.trace and any(keep.place.scope.supposed for keep in member.keeps)
    )
    filled = [hooked for trace in by_hooks for hooked in thawed(trace.start)]
    draft.conditions.append(keeps_no_gradient(draft.evidence, name, detacher.tensors, filled))
    if detacher.copied:
        _require_no_later_write(draft.program, detacher.copied)
        draft.conditions.append(nothing_writes_to(draft.evidence, detacher.copied))
    return [member.index for member in members if member.keeps]


def _require_no_later_write(program: Program, copied: list[tuple[Value, int]]) -> None:
    """As in `log.append(record); record["size"] = n`, where the stored copy would lack the new key."""
    for value, after in copied:
        writes = (
            effect
            for effect in program.record.effects[after:]
            if effect.kind == "write" and not effect.place.scope.supposed
        )
        if write := next((write for write in writes if not set(thawed(value)).isdisjoint(write.targets)), None):
            raise CannotRewrite(f"it would store a copy, and {line_of(write.place, write.node)} changes the original")


def store_gradients_too(refusal: WouldChangeResults) -> Fix:
    """The suggestion for code that needs more of the stored tensors than their values."""
    title = "After `backward()`, store what you need of each tensor: `.detach()` for its value, and its `.grad`"
    return offer(title, change("the code that reads the stored tensors has to change too"), refusal=refusal)


class _Detacher:
    def __init__(self, draft: Draft) -> None:
        self._draft, self._program = draft, draft.program
        self._done: set[ast.AST] = set()
        self.stores: list[Value] = []  # that lose their graphs
        self.tensors: set[Value] = set()  # that are stored detached
        self.copied: list[tuple[Value, int]] = []

    def cut(self, member: Member) -> None:
        assert member.trace is not None
        self._follow = member.trace.follow
        # A view, and the result of some loss functions, would go on keeping a much larger buffer.
        copies = member.holding.unviewed_bytes > max(MIB, member.graph_bytes // 20)
        self._call = ".detach().clone()" if copies else ".detach()"
        for keep in first_keeps(self._program, member):
            self._keep = keep
            self.stores += self._program.record.stores[keep.node]
            if self._cut_at_call(keep, member.trace.values):
                continue
            trained = (source for source in self._program.trained if source.op == "store" and source.node is keep.node)
            if keep.expression is None or any(store.detail is keep.expression for store in trained):
                raise CannotRewrite("the statement also serves training")
            is_attribute = any(isinstance(target, ast.Attribute) for target in getattr(keep.node, "targets", ()))
            is_item = not is_attribute and not isinstance(keep.node, ast.AugAssign)
            holds_items = keep in member.keeps and member.holding.length and is_item
            self._cut(keep.expression, keep.place, member.facts.item if holds_items else "tensor")

    def _cut_at_call(self, keep: Keep, values: list[Value]) -> bool:
        """For `meter.update(loss)`, detach the argument: the helper may be given plain numbers elsewhere."""
        calls = keep.place.scope.calls
        if keep.turn is None or keep.place.scope.supposed or len(calls) <= len(keep.turn.place.scope.calls):
            return False
        for place in reversed(list(keep.place.chain())):
            call = place.scope.calls[-1] if len(place.scope.calls) > len(keep.turn.place.scope.calls) else None
            outer = place.scope.caller
            if not isinstance(call, ast.Call) or outer is None or not self._only_keeps(call, values):
                continue
            arguments = [argument for argument in arguments_of(call) if self._has_graph(argument)]
            if arguments and all(map(self._always_has_graph, arguments)):
                for argument in arguments:
                    self._cut(argument, outer, "tensor")
                return True
        return False

    def _only_keeps(self, call: ast.Call, values: list[Value]) -> bool:
        def is_inside(place: Place | None) -> bool:
            return place is not None and call in place.scope.calls

        # If it picks a part of its argument, as in `outputs.loss`, the argument may be no tensor.
        builds = any(
            is_inside(value.place) and (value.op == "forward" or type(value.node) in PATHS[1:]) for value in values
        )
        trains = any(is_inside(backward.place) for backward in self._program.record.backwards)
        is_handed_on = any(escaped.graph and is_inside(escaped.place) for escaped in self._program.escaped)
        looks = (effect for effect in self._program.record.effects if effect.kind == "reads-grad")
        reads_gradient = any(is_inside(look.place) for look in looks)
        return not (builds or trains or is_handed_on or reads_gradient) and not any(
            trained.graph and is_inside(trained.place) for trained in self._program.trained
        )

    def _cut(self, node: ast.expr, place: Place, item: str) -> None:
        if node in self._done or not self._has_graph(node) or self._is_running_total(node):
            return
        self._done.add(node)
        objects = [target for value in self._program.record.values[node] for target in value.objects]
        if item == "tensor" and all(_is_plain_leaf(target) for target in objects):
            return  # it has no graph to free, and may have a `.grad` to lose
        if isinstance(node, ast.BinOp):
            parts = [node.left, node.right]
        elif isinstance(node, (ast.Tuple, ast.List, ast.Dict)) or any(
            target.op == "box" and target.node is node for target in objects
        ):
            parts = _parts_of(node)
            if item == "nested" and not all(
                type(part) in (ast.Tuple, ast.List, ast.Dict) for part in parts if self._has_graph(part)
            ):
                raise CannotRewrite("the items are objects of an unknown form")
        else:
            boxes = [type(target.node) for target in objects if target.op == "box"]
            self._cut_whole(
                node, place, _FORMS.get(boxes[0], item if item != "tensor" else "object") if boxes else item
            )
            return
        for part in parts:
            self._cut(part, place, "tensor")

    def _cut_whole(self, node: ast.expr, place: Place, item: str) -> None:
        rewrite = self._draft.at(place)
        objects = [target for value in self._program.record.values[node] for target in value.objects]
        self.tensors.update(objects, (member for whole in objects for part in whole.members for member in part.objects))
        if item != "tensor" or self._call != ".detach()":
            stores = self._program.record.stores[self._keep.node]
            self.copied += zip(
                self._program.record.values[node][::-1], (store.after for store in stores[::-1]), strict=False
            )
        if item == "tensor" and self._always_has_graph(node):
            rewrite.call_method(node, self._call)
            return
        self._draft.need(place, "torch")
        each = f"v{self._call} if torch.is_tensor(v) else v"
        if item == "tensor" and isinstance(node, PATHS):
            rewrite.surround(
                node, "(", f"{self._call} if torch.is_tensor({rewrite.text(node)}) else {rewrite.text(node)})"
            )
        elif item == "tensor":  # it may be no tensor, and must be computed only once
            rewrite.surround(node, f"(lambda v: {each})(", ")")
        elif item == "dict" and isinstance(node, (*PATHS, ast.Call)):
            rewrite.surround(node, f"{{k: {each} for k, v in ", ".items()}")
        elif item in ("tuple", "list") and isinstance(node, (*PATHS, ast.Call)):
            rewrite.surround(
                node, *((f"tuple({each} for v in ", ")") if item == "tuple" else (f"[{each} for v in ", "]"))
            )
        else:
            raise CannotRewrite("the value is not known to be a tensor")

    def _has_graph(self, node: ast.expr) -> bool:
        return any(self._follow(freeze(value)) for value in self._program.record.values[node])

    def _is_running_total(self, node: ast.expr) -> bool:
        """Whether its graph comes only from what the statement stored before, as in `totals.get(key, 0)`."""
        starts = [freeze(value) for value in self._program.record.values[node]]
        reached = upstream(
            starts,
            lambda source: self._follow(source) and not (source.op == "store" and source.node is self._keep.node),
        )
        is_fed_back = any(
            source.op == "store" and source.node is self._keep.node for source in upstream(starts, self._follow)
        )
        return is_fed_back and all(
            source.op not in ("forward", "leaf") and (source.inputs or source.op == "box") for source in reached
        )

    def _always_has_graph(self, node: ast.expr) -> bool:
        """Or at least is a tensor, as the same expression is when it runs without gradients."""
        objects = (target for value in self._program.record.values[node] for target in value.objects)
        return all(self._follow(freeze(target)) or (target.place and target.place.no_grad) for target in objects)


_FORMS: dict[type, str] = {
    ast.Dict: "dict",
    ast.DictComp: "dict",
    ast.Tuple: "tuple",
    ast.List: "list",
    ast.ListComp: "list",
}


def _is_plain_leaf(value: Value) -> bool:
    """Such as `x` after `x.requires_grad_()`. An attribute of a model may be any tensor."""
    return value.op == "leaf" and not value.inputs


def _parts_of(node: ast.expr) -> list[ast.expr]:
    """The expressions whose values a literal, a comprehension or a record's constructor puts in."""
    match node:
        case ast.Tuple() | ast.List() if not any(isinstance(element, ast.Starred) for element in node.elts):
            return node.elts
        case ast.Dict() if None not in node.keys:
            return node.values
        case ast.ListComp() | ast.GeneratorExp():
            return [node.elt]
        case ast.DictComp():
            return [node.value]
        case ast.Call() if not isinstance(node.func, ast.Name) or node.func.id not in ("list", "tuple", "map", "zip"):
            return arguments_of(node)
    raise CannotRewrite("the items are not written out")
