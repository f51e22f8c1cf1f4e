"""The conditions on which a model that nothing trains can be frozen with the same results.

What it computes then has no graph, unless its input has one, and a copy of it is frozen too.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.flow.effects import Effect
from jupyter_gpumem.advisor.flow.values import Forward, GraphLeaf, Place, Value, freeze, upstream
from jupyter_gpumem.advisor.proof.conditions import Condition, change, unless
from jupyter_gpumem.advisor.proof.gradients import PADDING_MASKS, may_mask_padding
from jupyter_gpumem.advisor.proof.obstacles import WouldChangeResults, line_of
from jupyter_gpumem.advisor.proof.waste.model_uses import ModelInSource
from jupyter_gpumem.advisor.source.syntax import is_switched_on, last_name, mentions, words
from jupyter_gpumem.model.holdings import Holding

_COPY = words("copy deepcopy AveragedModel")


def conditions(holding: Holding, frozen_at: Place, evidence: Evidence) -> list[Condition]:
    """The edit adds a line before `frozen_at`. `trains_beside` has shown that nothing uses the model's gradients."""
    record, model, name = evidence.program.record, ModelInSource(holding, evidence), f"`{holding.path}`"
    # A function that has the line freezes the model at its first call.
    runs = (place for backward in record.backwards for place in backward.place.chain() if place.stmt is frozen_at.stmt)
    since = min([frozen_at.moment, *(place.moment for place in runs)])
    later = [effect for effect in record.effects if effect.place.moment >= since and not effect.place.scope.supposed]
    return [
        unless(f"no cell so far trains {name} or reads its gradients", None),
        *_copies(holding, model, since, evidence),
        *_questions_to_its_weights(name, model, since, evidence),
        *_needs_of_a_graph(name, model, later),
        *_fast_path(name, model, later, evidence),
    ]


def _copies(holding: Holding, model: ModelInSource, since: int, evidence: Evidence) -> Iterator[Condition]:
    name = f"`{holding.path}`"
    for call in evidence.program.record.calls:
        if call.place.moment < since or last_name(call.node) not in _COPY or not call.node.args:
            continue
        line, original = line_of(call.place, call.node), call.node.args[0]
        if ast.unparse(original) == holding.path or mentions(ast.parse(holding.path), ast.unparse(original)):
            raise WouldChangeResults(f"the copy of {name} on {line} would be frozen too, and could not learn")
        if model.is_among(call.arguments[:1]) and last_name(original) != "state_dict":
            yield unless(f"no copy of {name} is to learn", f"{line} may make one, which would be frozen too")


def _questions_to_its_weights(name: str, model: ModelInSource, since: int, evidence: Evidence) -> Iterator[Condition]:
    """Such as a count of the trainable weights."""
    values = evidence.program.record.values
    questions = [node for node in values if isinstance(node, ast.Attribute) and node.attr == "requires_grad"]
    for node in questions:
        place = next((answer.place for answer in values[node] if answer.place and answer.place.moment >= since), None)
        if place and model.is_among(values.get(node.value, ())):
            yield change(f"{line_of(place, node)} asks whether {name} takes gradients, and will get another answer")


def _needs_of_a_graph(name: str, model: ModelInSource, later: list[Effect]) -> Iterator[Condition]:
    claim = f"nothing needs the graph of {name} alone"
    for effect in later:
        if effect.kind not in ("backward", "gradient", "grad-mode"):
            continue
        sources = [value for value in upstream(map(freeze, effect.targets)) if _brings_a_graph(value)]
        own = [source for source in sources if model.may_have_made(source)]
        if not own:
            continue
        line, has_no_other_source = line_of(effect.place, effect.node), len(own) == len(sources)
        if has_no_other_source and all(map(model.has_made, own)):
            if effect.kind != "grad-mode":
                raise WouldChangeResults(f"{line} takes gradients through {name} alone, and would raise an error")
            yield change(f"{line} asks about the graph of what {name} computes, and will find none")
        elif has_no_other_source and not _has_another_model(model, own):
            yield unless(claim, f"{line} may")
        elif effect.kind == "gradient" and _owes_its_graph_to(model, own):
            yield unless(claim, f"{line} may take a gradient inside it")


def _brings_a_graph(value: Value) -> bool:
    """A loss such as `nn.MSELoss()` is called as a model is, and has no weights."""
    return isinstance(value, GraphLeaf) or (isinstance(value, Forward) and not value.callee_maker.endswith("Loss"))


def _has_another_model(model: ModelInSource, own: list[Value]) -> bool:
    """A helper that runs whichever model it is given was called more than once for these values."""
    return len({value.place.scope.calls for value in own if value.place and not model.has_made(value)}) > 1


def _owes_its_graph_to(model: ModelInSource, own: list[Value]) -> bool:
    """Whether a value on the way owes its graph to the model alone, so that `autograd.grad` may be asked for it."""
    for value in own:
        sources = filter(_brings_a_graph, upstream([value]))
        if all(map(model.may_have_made, sources)):
            return True
    return False


def _fast_path(name: str, model: ModelInSource, later: list[Effect], evidence: Evidence) -> Iterator[Condition]:
    """With frozen weights, a `TransformerEncoder` in eval mode skips the positions that a mask calls padding."""
    if not evidence.snapshot.layers.has_fast_path:
        return
    for effect in later:
        if not may_mask_padding(effect) or not model.may_run(effect.node, effect.place):
            continue
        line = line_of(effect.place, effect.node)
        if any(is_switched_on(effect.node, mask) for mask in PADDING_MASKS):
            yield change(f"the `TransformerEncoder` on {line} gives zeros at padded positions once it is frozen")
        else:
            yield unless(f"no `TransformerEncoder` in {name} gets a padding mask", f"{line} may pass one")
