"""The advice that fits what a container holds: models, a metric's inputs, each epoch's outputs, or whole outputs."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass

from jupyter_gpumem.advisor.analyses.account import free_ram
from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.analyses.failure import place_of
from jupyter_gpumem.advisor.analyses.value_uses import Use, uses_in
from jupyter_gpumem.advisor.fixes.arguments import replace_node, set_keyword
from jupyter_gpumem.advisor.fixes.draft import Draft
from jupyter_gpumem.advisor.fixes.retry import attempt
from jupyter_gpumem.advisor.flow.values import Place, Value, freeze, upstream
from jupyter_gpumem.advisor.proof.conditions import Condition, change, doubt, offer
from jupyter_gpumem.advisor.proof.copies import nothing_writes_to
from jupyter_gpumem.advisor.proof.data.readers import (
    argmax_is_by_row,
    nothing_else_reads,
    nothing_reads_field,
    other_reader,
)
from jupyter_gpumem.advisor.source.rewrite import CannotRewrite
from jupyter_gpumem.advisor.source.syntax import argument, assigned_in, is_call_of, is_switched_on, paths_in, root_name
from jupyter_gpumem.advisor.switches.table import fixes_for
from jupyter_gpumem.model.facts.tasks import DatasetMap, task_of
from jupyter_gpumem.model.holdings import Holding, LibraryCall
from jupyter_gpumem.model.report import RAM, Fix

_MOVED = "the numbers stay the same, but the code that uses them must fetch them from there"
_REDUCE = "Reduce each item to what you need before you store it, such as its mean or a metric"
_TO_RAM = "Move each item off the GPU as you store it, with `.cpu()`"
_EXTRAS = {"output_hidden_states": "hidden_states", "output_attentions": "attentions"}
_WHOLE = ("store", "either", "contents", "box")


@dataclass(frozen=True)
class _Fill:
    """The statement that adds to the container."""

    evidence: Evidence
    holding: Holding
    store: Value
    place: Place
    container: str  # as that statement writes it

    @property
    def item(self) -> ast.expr:
        if not isinstance(self.store.detail, ast.expr):
            raise CannotRewrite("the source does not show what is stored")
        return self.store.detail

    @property
    def containers(self) -> list[Value]:
        record = self.evidence.program.record
        if isinstance(node := self.store.node, ast.Assign) and isinstance(node.targets[0], ast.Subscript):
            return record.values.get(node.targets[0].value, [])
        return [call.receiver for call in record.calls if call.node is node and call.receiver]

    def only_fills(self, use: Use) -> bool:
        return use.place.stmt is self.place.stmt or is_call_of(use.parent, "len")


def remedies(evidence: Evidence, holding: Holding, store: Value | None, device: str, size: int) -> list[Fix]:
    """Best first. `store` is the latest that added an item, where the source shows one."""
    fill = _Fill(evidence, holding, store, store.place, _container(store.node)) if store and store.place else None
    if holding.weight_bytes:
        return list(_for_models(fill, device))
    if holding.has_model and device == RAM:
        return _for_estimators()
    particular = [fix for find in (_each_epoch, _unread_extras, _only_argmax) if fill and (fix := find(fill))]
    if holding.root.kind == "traceback":
        particular += for_mapped_function(evidence)
    is_tensor = holding.arrays == holding.length and evidence.snapshot.failure and size < free_ram(evidence) / 2
    general = in_general(device)
    if fill and is_tensor and device != RAM and (moved := _moved(fill)).edits:
        general = [moved, *(other for other in general if other.title != _TO_RAM)]
    return [*particular, *(other for other in general if other.title != _REDUCE or not particular)]


def in_general(device: str) -> list[Fix]:
    """How long it was to become is not known, so moving it to RAM is only a suggestion."""
    moves = [] if device == RAM else [offer(_TO_RAM, doubt(_MOVED))]
    latest = offer(
        "Keep only the latest items, in a `collections.deque(maxlen=...)`", change("the older ones are dropped")
    )
    on_disk = offer("Write the items to disk as they come, for example into a `numpy.memmap`", doubt(_MOVED))
    return [offer(_REDUCE), *moves, latest, on_disk]


def for_library(evidence: Evidence, call: LibraryCall | None, device: str) -> list[Fix]:
    """The library's own switches. No other edit can reach into it, so it must be given less to keep."""
    if switches := fixes_for(evidence, "pile") if call else []:
        return switches
    if call is None or call.function in ("fit", "train"):
        return [offer("Empty it as you go, or turn off what fills it", change("the older items are dropped"))]
    away = "write each result to disk" if device == RAM else "move each result to RAM with `.cpu()`"
    return [offer(f"Call `{call.function}()` on a part of the input at a time, and {away}", doubt(_MOVED))]


def for_mapped_function(evidence: Evidence) -> list[Fix]:
    """What a function collects for one batch of `Dataset.map` shrinks with that batch."""
    mapping = task_of(evidence.facts.tasks, DatasetMap)
    return fixes_for(evidence, "pile") if mapping and mapping.batch else []


def for_metric(evidence: Evidence) -> list[Fix]:
    in_ram = offer("Make the metric with `compute_on_cpu=True`, which keeps its inputs in RAM", doubt(_MOVED))
    return [*fixes_for(evidence, "pile"), in_ram]


def _container(node: ast.AST | None) -> str:
    match node:
        case ast.Call(ast.Attribute(owner)) | ast.Assign([ast.Subscript(owner)]) | ast.AugAssign(owner):
            return ast.unparse(owner)
    return ""


def _for_models(fill: _Fill | None, device: str) -> Iterator[Fix]:
    def edit(draft: Draft) -> None:
        assert fill is not None
        if reader := other_reader(fill.evidence, fill.containers, "the models", fill.only_fills):
            raise CannotRewrite(f"{reader}, and would have to load their weights first")
        model, rewrite = fill.item, draft.at(fill.place)
        model = model.args[0] if isinstance(model, ast.Call) and is_call_of(model, "deepcopy") and model.args else model
        if not any(
            stored.is_model for value in draft.program.record.values.get(model, [])[-1:] for stored in value.objects
        ):
            raise CannotRewrite("what is stored may be more than a model")
        copy = ".cpu()" if device != RAM else ".clone()"
        replace_node(
            rewrite,
            fill.item,
            f"{{name: weight{copy} for name, weight in {rewrite.operand(model)}.state_dict().items()}}",
        )

    title = "Keep only each model's `state_dict`" + " on the CPU" * (device != RAM) + ", without its gradients"
    condition = change("it then holds weights in place of models, so load them with `load_state_dict` to use one")
    yield attempt(fill.evidence, title, condition, edit) if fill else offer(title, condition)
    yield offer(
        "Save each one to disk, with `torch.save(model.state_dict(), path)`, and keep only the path", doubt(_MOVED)
    )


def _for_estimators() -> list[Fix]:
    """They have no `state_dict`, and neither a mean nor a place in an array."""
    return [
        offer(
            "Save each model to disk, for example with `joblib.dump(model, path)`, and keep only the path",
            doubt("the models stay the same, but the code that uses one must load it first"),
        ),
        offer(
            "Take each model's predictions or score inside the loop, and store those in its place",
            change("the models are gone afterwards, so they can predict nothing else"),
        ),
        offer("Keep only the best model so far", change("the other models are dropped")),
    ]


def _each_epoch(fill: _Fill) -> Fix | None:
    """It is read once an epoch, and never emptied."""
    name, turns = fill.container, fill.place.turns
    reads = [use.place for use in uses_in(fill.evidence).of(fill.containers) if not fill.only_fills(use)]
    functions = [read.scope.function.node for read in reads if read.scope.function]
    hook = next(
        (
            function
            for function in functions
            if isinstance(function, ast.FunctionDef) and function.name.endswith("_epoch_end")
        ),
        None,
    )
    is_between = len(turns) > 1 and any(read.is_in(turns[-2].loop) and not read.is_in(turns[-1].loop) for read in reads)
    scope = hook or (turns[-2].loop if is_between else None)
    if not name or scope is None or name in assigned_in(scope) or f"{name}.clear" in paths_in(scope):
        return None
    if not hook and (function := fill.place.scope.function) and name in assigned_in(function.node):
        return None  # each call makes it anew

    def edit(draft: Draft) -> None:
        if hook and not isinstance(hook.body[-1], ast.Return):
            draft.at(place_of(fill.evidence, hook.body[-1])).insert_after(hook.body[-1], f"{name}.clear()")
        elif not hook and turns[-1].place.scope is fill.place.scope and isinstance(turns[-1].loop, ast.stmt):
            draft.at(turns[-1].place).insert_before(turns[-1].loop, f"{name}.clear()")
        else:
            raise CannotRewrite("the source shows no statement at which an epoch ends")

    condition = change("what is computed from it then covers only one epoch, not all the epochs so far")
    return attempt(fill.evidence, f"Empty it once an epoch, with `{name}.clear()`", condition, edit)


def _unread_extras(fill: _Fill) -> Fix | None:
    """A model's whole output is stored, with the states of every layer, which no cell reads."""
    stored = upstream([freeze(fill.store)], lambda value: value.op in (*_WHOLE, "forward"))
    output = next((value for value in stored if value.op == "forward"), None)
    if output is None or output.place is None or not isinstance(output.node, ast.Call):
        return None
    call, place, evidence = output.node, output.place, fill.evidence
    outputs = evidence.program.record.values[call]
    asked = {name: field for name, field in _EXTRAS.items() if is_switched_on(call, name)}
    conditions = {name: nothing_reads_field(evidence, outputs, field) for name, field in asked.items()}
    unread = [name for name, condition in conditions.items() if condition.holds]
    if not unread:
        return None

    def edit(draft: Draft) -> None:
        for name in unread:
            set_keyword(draft.at(place), call, name, "False")

    fields = " and ".join(f"`{_EXTRAS[name]}`" for name in unread)
    return attempt(evidence, f"Do not ask for every layer's {fields}, which nothing reads", conditions[unread[0]], edit)


def _only_argmax(fill: _Fill) -> Fix | None:
    """Its one use is such as `torch.cat(scores).argmax(-1)`, with or without a name for what was joined."""
    evidence, uses = fill.evidence, uses_in(fill.evidence)
    reads = [use for use in uses.of(fill.containers) if not fill.only_fills(use)]
    if len(reads) != 1 or not is_call_of(fill.store.node, "append") or not _joins_rows(reads[0]):
        return None
    joined = uses.values_of(reads[0].parent)
    last = next(iter(uses.of(joined)), None)
    call = uses.parent(last.parent) if last else None
    if last is None or not isinstance(call, ast.Call) or call.func is not last.parent or not is_call_of(call, "argmax"):
        return None
    given = argument(call, 0, "dim", "axis")
    axis = ast.unparse(given) if given and len(call.args) + len(call.keywords) == 1 else ""
    claim = "the cells so far take only the `argmax` of the scores"
    only_use = nothing_else_reads(evidence, joined, "the scores", claim, lambda use: use.node is last.node)
    rank = len(fill.holding.pile.example.shape) if fill.holding.pile else None
    if axis not in ("1", "-1") or not only_use.holds or rank == 1:
        return None

    def edit(draft: Draft) -> None:
        draft.at(fill.place).call_method(fill.item, f".argmax({axis})")
        rewrite = draft.at(last.place)
        line, column = rewrite.end(call.func)
        rewrite.replace((line, column - len(".argmax")), rewrite.end(call), "")
        draft.conditions += [argmax_is_by_row(fill.item, axis, rank), _is_not_changed_later(fill)]

    return attempt(evidence, "Store only the `argmax` of each batch", only_use, edit)


def _joins_rows(use: Use) -> bool:
    call = use.parent
    if use.is_inside or not isinstance(call, ast.Call) or not is_call_of(call, "cat", "concat", "concatenate"):
        return False
    options = [*call.args[1:], *(keyword.value for keyword in call.keywords)]
    is_first = call.args[:1] == [use.node] and root_name(call) not in ("pd", "pandas", "tf", "tensorflow")
    return is_first and [ast.unparse(option) for option in options] in ([], ["0"])


def _is_not_changed_later(fill: _Fill) -> Condition:
    stores = fill.evidence.program.record.stores[fill.store.node] if fill.store.node else [fill.store]
    return nothing_writes_to(fill.evidence, [(store, store.after) for store in stores])


def _moved(fill: _Fill) -> Fix:
    def edit(draft: Draft) -> None:
        draft.at(fill.place).call_method(fill.item, ".cpu()")
        draft.conditions.append(_is_not_changed_later(fill))

    claim = "no code needs the items to be on the GPU"
    unread = nothing_else_reads(fill.evidence, fill.containers, f"`{fill.container}`", claim, fill.only_fills)
    return attempt(fill.evidence, _TO_RAM, unread, edit)
