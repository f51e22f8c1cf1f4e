"""Whether the source does anything with a model's weights or their gradients."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator

from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.flow import vocabulary
from jupyter_gpumem.advisor.flow.effects import NOT_FOLLOWED, first_of
from jupyter_gpumem.advisor.flow.machine import Record
from jupyter_gpumem.advisor.flow.values import (
    REFERENCES,
    Backward,
    Forward,
    GraphLeaf,
    Place,
    Value,
    stored_expression,
    upstream,
)
from jupyter_gpumem.advisor.proof.obstacles import unread_code, writes_weights
from jupyter_gpumem.advisor.source.graphs import reachable
from jupyter_gpumem.advisor.source.syntax import called_names, last_name, words
from jupyter_gpumem.model.holdings import Holding

_WATCH_GRADIENTS = words("register_backward_hook register_full_backward_hook register_hook retain_grad")
_LEAVE_WEIGHTS_ALONE = vocabulary.SAME_MODEL | words("forward load_state_dict state_dict zero_grad")


class ModelInSource:
    """Tells the values and the calls of one model from those of others."""

    def __init__(self, holding: Holding, evidence: Evidence) -> None:
        self._record = evidence.program.record
        stores = evidence.program.candidates(holding, evidence.snapshot.stack)
        self.objects = set(reachable((stored for value in stores for stored in value.objects), _parts))
        # The analysis takes a deep copy for its original, so a copy is known only by where it was stored.
        self.copies = set(filter(_is_copy, upstream(stores, lambda value: isinstance(value, REFERENCES))))

    def is_among(self, values: Iterable[Value]) -> bool:
        """Whether they are the model, a part of it or something that holds it."""
        return _leads_to(values, self.copies or self.objects)

    def may_run(self, call: ast.AST | None, place: Place) -> bool:
        return any(any(was_model) for was_model in self._callees(call, place))

    def may_have_made(self, source: Value) -> bool:
        if isinstance(source, GraphLeaf) and source in self.objects and not self.copies:
            return True
        return source.place is not None and self.may_run(
            source.node if isinstance(source, Forward) else None, source.place
        )

    def has_made(self, source: Value) -> bool:
        """Whether it has for certain. A helper's `model(x)` may stand for several models."""
        if isinstance(source, GraphLeaf) or source.place is None:
            return self.may_have_made(source)
        return any(was_model and all(was_model) for was_model in self._callees(source.node, source.place))

    def _callees(self, call: ast.AST | None, place: Place) -> Iterator[list[bool]]:
        """One list for the call, and one for each call that led to it.

        The list says, for each time that the analysis met that call, whether the callee was the model.
        """
        if call is None:
            return
        for node in (*place.scope.calls, call):
            if not isinstance(node, ast.Call):
                continue
            callee = node.func
            if isinstance(callee, ast.Attribute) and callee not in self._record.values:  # a method
                callee = callee.value
            values = self._record.values.get(callee, ())
            yield [_leads_to([value], self.copies or self.objects, into_holders=False) for value in values]


def trains_beside(holding: Holding, evidence: Evidence) -> Backward | None:
    """The latest backward pass that trains another model, if the source shows no use of this one's gradients."""
    record, model = evidence.program.record, ModelInSource(holding, evidence)
    effects = [effect for effect in record.effects if not effect.place.scope.supposed]
    if not model.objects or record.skipped_cells or unread_code(evidence, effects) or first_of(effects, "unknown"):
        return None
    if any(part.is_unseen for part in model.objects) or _may_be_used(record, model):
        return None
    training_cells = {effect.place.top.code for effect in effects if effect.kind == "step"}
    for backward in reversed(record.backwards):
        if not backward.supposed and backward.place.top.code in training_cells:
            return backward
    return None


def _may_be_used(record: Record, model: ModelInSource) -> bool:
    for effect in record.effects:
        if effect.kind in ("outside", "grad-mode") and called_names(effect.node) & _WATCH_GRADIENTS:
            return True
    handed_on = (value for effect in record.effects if effect.kind in NOT_FOLLOWED for value in effect.targets)
    if _leads_to(handed_on, model.objects, past_copies=True):
        return True
    return model.is_among(_may_give_weights(record) if model.copies else _with_used_weights(record))


def _may_give_weights(record: Record) -> list[Value]:
    """The values of which the code takes the weights, or any attribute that is not known to leave them alone."""
    owners: list[Value] = []
    for node in record.values:
        if isinstance(node, ast.Attribute) and node.attr not in _LEAVE_WEIGHTS_ALONE:
            owners += record.values.get(node.value, ())
    owners += [call.receiver for call in record.calls if call.receiver and call.name[1:] in vocabulary.WEIGHTS]
    return owners


def _with_used_weights(record: Record) -> list[Value]:
    """The values whose weights the code changes or takes, or whose gradients it reads. To count weights is no use."""
    used: list[Value] = []
    for effect in record.effects:
        if effect.kind in ("reads-grad", "step") or writes_weights(effect):
            used += effect.targets
    for call in record.calls:
        if call.receiver and call.name[1:] in vocabulary.WEIGHTS and "numel" not in called_names(call.place.stmt):
            used.append(call.receiver)
    for node, values in record.values.items():
        if last_name(node) in ("weight", "bias"):
            used += values
    return used


def _parts(model: Value) -> list[Value]:
    """The layers and weights that the user's class keeps in its attributes."""
    kept = (part for slot in (*model.slots.values(), *model.items) if not _is_copy(slot) for part in slot.objects)
    return [part for part in kept if part.is_model or isinstance(part, GraphLeaf)]


def _is_copy(value: Value) -> bool:
    stored = stored_expression(value)
    return stored is not None and "deepcopy" in called_names(stored)


def _leads_to(
    values: Iterable[Value], model: set[Value], *, past_copies: bool = False, into_holders: bool = True
) -> bool:
    """Whether they are the model, a part of it or something that holds it. What it has computed is none of those."""

    def behind(value: Value) -> list[Value]:
        if isinstance(value, Forward) or (_is_copy(value) and not past_copies):
            return []
        return [*value.inputs, *value.slots.values(), *value.items] if into_holders else list(value.inputs)

    return not model.isdisjoint(reachable(values, behind))
