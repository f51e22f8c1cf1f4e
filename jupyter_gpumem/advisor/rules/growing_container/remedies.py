"""The advice that fits what a container holds: models, a metric's inputs, each epoch's outputs, or whole outputs."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass

from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.analyses.failure import free_ram, place_of, statement_with
from jupyter_gpumem.advisor.analyses.growth import is_written
from jupyter_gpumem.advisor.fixes.arguments import replace_node, set_keyword
from jupyter_gpumem.advisor.fixes.draft import Draft
from jupyter_gpumem.advisor.fixes.retry import attempt
from jupyter_gpumem.advisor.flow.values import Place, Value, freeze, upstream
from jupyter_gpumem.advisor.proof.conditions import change, doubt, offer
from jupyter_gpumem.advisor.source.parsing import parse
from jupyter_gpumem.advisor.source.rewrite import CannotRewrite
from jupyter_gpumem.advisor.source.syntax import (
    argument,
    assigned_in,
    first_target,
    is_call_of,
    is_switched_on,
    mentions,
    nodes_of,
)
from jupyter_gpumem.advisor.unfinished_list import UnfinishedList
from jupyter_gpumem.model.holdings import Holding
from jupyter_gpumem.model.report import RAM, Fix

_MOVED = "the numbers stay the same, but the code that uses them must fetch them from there"
_EXTRAS = {"output_hidden_states": "hidden_states", "output_attentions": "attentions"}
_WHOLE = ("store", "either", "contents", "box")


@dataclass(frozen=True)
class _Fill:
    """The statement that adds to the container."""

    evidence: Evidence
    store: Value
    place: Place
    container: str  # as that statement writes it

    @property
    def item(self) -> ast.expr:
        if not isinstance(self.store.detail, ast.expr):
            raise CannotRewrite("the source does not show what is stored")
        return self.store.detail

    @property
    def reads(self) -> list[ast.expr]:
        """The other places in its cell that read the container, `len` aside."""
        parsed = parse(self.place.code.text)
        found = mentions(parsed.tree, self.container) if parsed else []
        counted = {
            it
            for call in nodes_of(ast.Call, parsed.tree if parsed else [])
            if is_call_of(call, "len")
            for it in call.args
        }
        own = set(nodes_of(ast.expr, self.place.stmt))
        return [it for it in found if isinstance(getattr(it, "ctx", None), ast.Load) and it not in own | counted]


def remedies(evidence: Evidence, holding: Holding, store: Value | None, device: str, size: int) -> list[Fix]:
    """Best first. `store` is the latest that added an item, where the source shows one."""
    fill = _Fill(evidence, store, store.place, _container(store.node)) if store and store.place else None
    if holding.weight_bytes:
        return list(_for_models(fill, device))
    particular = [it for find in (_each_epoch, _unread_extras, _only_argmax) if fill and (it := find(fill))]
    reduce = offer("Reduce each item to what you need before you store it, such as its mean or a metric")
    general = [
        *[reduce] * (not particular),
        offer("Keep only the latest items, in a `collections.deque(maxlen=...)`", change("the older ones are dropped")),
        offer("Write the items to disk as they come, for example into a `numpy.memmap`", doubt(_MOVED)),
    ]
    if device != RAM:
        title = "Move each item off the GPU as you store it, with `.cpu()`"
        is_tensor = (
            fill and holding.arrays == holding.length and evidence.snapshot.failure and size < free_ram(evidence) / 2
        )
        moved = (
            attempt(evidence, title, doubt(_MOVED), lambda it: _move(it, fill))
            if is_tensor
            else offer(title, doubt(_MOVED))
        )
        general.insert(0 if moved.edits or particular else 1, moved)
    return [*particular, *general]


def for_unfinished(lost: UnfinishedList) -> list[Fix]:
    """How long it was to become is not known, so moving it to RAM is only a suggestion."""
    reduce = offer("Reduce each item to what you need before you store it, such as its mean or a metric")
    moved = offer("Move each item off the GPU as you store it, with `.cpu()`", doubt(_MOVED))
    return [reduce, *[moved] * (lost.device != RAM), offer("Use a generator, and work on one item at a time")]


def reset_metric(evidence: Evidence, name: str) -> Fix:
    def edit(draft: Draft) -> None:
        calls = (it for it in reversed(evidence.program.record.calls) if it.name == ".compute" and it.place.turns)
        call = next((it for it in calls if ast.unparse(it.node.func) == f"{name}.compute"), None)
        if call is None or isinstance(call.place.stmt, (ast.Return, ast.If, ast.While, ast.For, ast.With)):
            raise CannotRewrite("no loop calls its `compute()`")
        draft.at(call.place).insert_after(call.place.stmt, f"{name}.reset()")

    condition = change("each value then covers only its own epoch, not all the epochs so far")
    return attempt(evidence, f"Call `{name}.reset()` after each `compute()`", condition, edit)


def _container(node: ast.AST | None) -> str:
    match node:
        case ast.Call(ast.Attribute(owner)) | ast.Assign([ast.Subscript(owner)]) | ast.AugAssign(owner):
            return ast.unparse(owner)
    return ""


def _for_models(fill: _Fill | None, device: str) -> Iterator[Fix]:
    def edit(draft: Draft) -> None:
        if fill is None or fill.reads:
            raise CannotRewrite("the code that uses the models would have to load their weights")
        model, rewrite = fill.item, draft.at(fill.place)
        model = model.args[0] if isinstance(model, ast.Call) and is_call_of(model, "deepcopy") and model.args else model
        if not any(it.is_model for value in draft.program.record.values.get(model, [])[-1:] for it in value.objects):
            raise CannotRewrite("what is stored may be more than a model")
        copy = ".cpu()" if device != RAM else ".clone()"
        replace_node(
            rewrite,
            fill.item,
            f"{{name: weight{copy} for name, weight in {rewrite.operand(model)}.state_dict().items()}}",
        )

    title = "Keep only each model's `state_dict`" + " on the CPU" * (device != RAM) + ", without its gradients"
    condition = doubt(
        "the weights are the same, but code that uses a model must first load them with `load_state_dict`"
    )
    yield attempt(fill.evidence, title, condition, edit) if fill else offer(title, condition)
    yield offer(
        "Save each one to disk, with `torch.save(model.state_dict(), path)`, and keep only the path", doubt(_MOVED)
    )


def _each_epoch(fill: _Fill) -> Fix | None:
    """It is read once an epoch, and never emptied."""
    name, reads = fill.container, set(fill.reads)
    loops = [
        it.stmt for it in fill.place.chain() if isinstance(it.stmt, (ast.For, ast.While)) and it.code is fill.place.code
    ]
    parsed = parse(fill.place.code.text)
    hooks = [
        it
        for it in nodes_of(ast.FunctionDef, parsed.tree if parsed else [])
        if re.fullmatch(r"on_\w+_epoch_end", it.name)
    ]
    hook = next((it for it in hooks if not reads.isdisjoint(nodes_of(ast.expr, it))), None)
    between = reads & set(nodes_of(ast.expr, loops[1])) - set(nodes_of(ast.expr, loops[0])) if len(loops) > 1 else set()
    scope = hook or (loops[1] if between else None)
    if not name or scope is None or name in assigned_in(scope) or f"{name}.clear" in ast.unparse(scope):
        return None

    def edit(draft: Draft) -> None:
        if hook and isinstance(hook.body[-1], ast.Return):
            raise CannotRewrite("that method ends with a `return`")
        rewrite = draft.at(place_of(fill.evidence, hook.body[-1] if hook else loops[0]))
        rewrite.insert_after(hook.body[-1], f"{name}.clear()") if hook else rewrite.insert_before(
            loops[0], f"{name}.clear()"
        )

    condition = change("what is computed from it then covers only one epoch, not all the epochs so far")
    return attempt(fill.evidence, f"Empty it once an epoch, with `{name}.clear()`", condition, edit)


def _unread_extras(fill: _Fill) -> Fix | None:
    """A model's whole output is stored, with the states of every layer, which no cell reads."""
    outputs = [
        it for it in upstream([freeze(fill.store)], lambda it: it.op in (*_WHOLE, "forward")) if it.op == "forward"
    ]
    for output in outputs[:1]:
        asking = [it for it in upstream([output], lambda _: True) if isinstance(it.node, ast.Call) and it.place]
        for name, field in _EXTRAS.items():
            call = next((it for it in asking if is_switched_on(it.node, name)), None)
            if call and not is_written(fill.evidence, rf"(?<!output_)\b{field}\b|\[-?[1-3]\]\["):

                def edit(draft: Draft, call: Value = call, name: str = name) -> None:
                    assert call.place and isinstance(call.node, ast.Call)
                    set_keyword(draft.at(call.place), call.node, name, "False")

                condition = doubt(f"no cell so far reads `{field}`, and the other outputs stay the same")
                return attempt(
                    fill.evidence, f"Do not ask for every layer's `{field}`, which nothing reads", condition, edit
                )
    return None


def _only_argmax(fill: _Fill) -> Fix | None:
    """Its one use is such as `torch.cat(scores).argmax(-1)`, with or without a name for what was joined."""
    parsed, reads = parse(fill.place.code.text), fill.reads
    if parsed is None or len(reads) != 1:
        return None
    joins = (it for it in nodes_of(ast.Call, parsed.tree) if is_call_of(it, "cat", "concatenate") and it.args == reads)
    joined: ast.expr | None = next(joins, None)
    if name := next((first_target(it) for it in nodes_of(ast.Assign, parsed.tree) if it.value is joined), None):
        uses = [it for it in mentions(parsed.tree, name) if isinstance(getattr(it, "ctx", None), ast.Load)]
        joined = uses[0] if len(uses) == 1 else None
    calls = (it for it in nodes_of(ast.Call, parsed.tree) if is_call_of(it, "argmax"))
    call = next((it for it in calls if joined and getattr(it.func, "value", None) is joined), None)
    axis = argument(call, 0, "dim", "axis") if call else None
    if not (call and joined and axis) or ast.unparse(axis) not in ("1", "-1"):
        return None

    def edit(draft: Draft) -> None:
        draft.at(fill.place).call_method(fill.item, f".argmax({ast.unparse(axis)})")
        rewrite = draft.at(place_of(fill.evidence, statement_with(fill.place.code, call)))
        rewrite.replace(rewrite.end(joined), rewrite.end(call), "")

    condition = doubt("this cell takes only the `argmax`, but a later one may need the scores")
    return attempt(fill.evidence, "Store only the `argmax` of each batch", condition, edit)


def _move(draft: Draft, fill: _Fill | None) -> None:
    assert fill is not None
    draft.at(fill.place).call_method(fill.item, ".cpu()")
