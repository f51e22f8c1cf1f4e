"""What else a setting's number is used for, and so which link of its trail to edit."""

from __future__ import annotations

import ast
from collections.abc import Callable, Collection, Iterator
from functools import cache

from jupyter_gpumem.advisor.analyses.evidence import Evidence, once
from jupyter_gpumem.advisor.analyses.settings.numbers import Numbers
from jupyter_gpumem.advisor.analyses.settings.paths import Path, sites_in
from jupyter_gpumem.advisor.analyses.settings.search import Setting, batch_loop
from jupyter_gpumem.advisor.analyses.settings.trails import NumberTrail, Site, Spot, site_of
from jupyter_gpumem.advisor.analyses.settings.uses import SizeUse, UseKind, argument_uses, origin_key
from jupyter_gpumem.advisor.flow import vocabulary
from jupyter_gpumem.advisor.flow.values import Value
from jupyter_gpumem.advisor.source.syntax import arguments_of, words

TRAINING_CALLS = words(".fit .fit_generator .train_on_batch")


@once
def numbers_of(evidence: Evidence) -> Numbers:
    return Numbers(evidence.program.record)


@once
def layer_sizes(evidence: Evidence) -> set[Spot]:
    """A number that is also a layer's width must stay, or the model would be another."""
    numbers, spots = numbers_of(evidence), set[Spot]()
    for call in evidence.program.record.calls:
        if vocabulary.makes_layer(call.name) or ".layers." in call.name:
            sizes = (Site(argument, call.place) for argument in arguments_of(call.node))
            spots.update(spot for size in sizes for trail in numbers.trails(size) for spot in trail.spots)
    return spots


@once
def _training_uses(evidence: Evidence) -> list[tuple[SizeUse, Site]]:
    """Each with the call that trains on its batches."""
    record, found = evidence.program.record, []
    starts = [
        (Site(backward.node, backward.place), backward.roots)
        for backward in record.backwards
        if isinstance(backward.node, ast.Call)
    ]
    for call in record.calls:
        site = Site(call.node, call.place)
        if call.name in TRAINING_CALLS and (result := site.value(record)):
            starts.append((site, (result,)))
    path = Path(record=record, purpose="train")
    for site, roots in starts:
        known = len(path.uses)
        path.follow(numbers_of(evidence), roots)
        found += [(use, site) for use in path.uses[known:] if use.kind != UseKind.DRAW]
    return found


def spared_spots(evidence: Evidence, setting: Setting) -> set[Spot]:
    """The spots that an edit must leave as they are. An evaluation that ran out is no reason to change the training."""
    spared = set(layer_sizes(evidence))
    training = [use for use, _ in _training_uses(evidence) if use.kind <= UseKind.DEFAULT]
    if {_call_path(use) for use in training} & {_call_path(use) for use in setting.uses}:
        return spared
    of_training = {spot for use in training for trail in use.trails for spot in trail.spots}
    own = {spot for trail in setting.trails for spot in trail.spots} - of_training
    can_part = all(trail.spots & own for trail in setting.trails) and not _is_read_beside(evidence, setting, own)
    return spared | of_training if can_part else spared


def _call_path(use: SizeUse) -> tuple[ast.AST, ...]:
    """It tells apart two loaders that one function has made."""
    return (*use.site.place.scope.calls, use.site.node)


def _is_read_beside(evidence: Evidence, setting: Setting, own: Collection[Spot]) -> bool:
    """Whether the failed code has its batch size in other places too, which would then be out of step."""
    numbers = numbers_of(evidence)
    origins = {origin_key(numbers, trail) for trail in setting.trails}
    on_the_way = {spot for trail in setting.trails for spot in trail.spots}
    for site in _sites_beside(evidence, setting):
        for trail in (trail for trail in numbers.trails(site) if trail.size in (setting.size, None)):
            is_apart = trail.spots.isdisjoint(own) and trail.links[0].spot not in on_the_way
            if is_apart and origin_key(numbers, trail) in origins:
                return True
    return False


def _sites_beside(evidence: Evidence, setting: Setting) -> Iterator[Site]:
    """The failed loop, and any arithmetic outside it, such as `steps = len(rows) // BATCH`."""
    record, loop = evidence.program.record, batch_loop(evidence)
    for node, places in record.values_at.items():
        if isinstance(node, ast.BinOp):
            for place in places:
                if place.top.code is evidence.cells[-1] or setting.kind == UseKind.STRIDE:
                    yield from (Site(side, place) for side in (node.left, node.right))
    if loop is not None and loop in record.places:
        yield from sites_in(record, record.places[loop].scope, loop)


def edited_keys(evidence: Evidence, setting: Setting) -> set[object]:
    """What an edit of the setting changes. A trail is changed with it if `keys_of` gives one of these."""
    numbers, spared = numbers_of(evidence), spared_spots(evidence, setting)
    keys: set[object] = set()
    for trail in setting.trails:
        free = [link for link in trail.links if link.spot not in spared]
        keys.update(link.spot for link in free[-1:])
        if trail.spots.isdisjoint(spared):
            keys.add(origin_key(numbers, trail))
    return keys


def keys_of(numbers: Numbers, trail: NumberTrail) -> set[object]:
    return {*trail.spots, origin_key(numbers, trail)}


@once
def _edited(evidence: Evidence) -> Callable[[Setting], set[object]]:
    return cache(lambda setting: edited_keys(evidence, setting))


def follows(evidence: Evidence, setting: Setting, trail: NumberTrail) -> bool:
    """Whether that number goes down when the setting does."""
    return not _edited(evidence)(setting).isdisjoint(keys_of(numbers_of(evidence), trail))


def shared_training(evidence: Evidence, setting: Setting) -> Site | None:
    """A call that trains on batches whose size goes down with the setting."""
    for use, training in _training_uses(evidence):
        if any(follows(evidence, setting, trail) for trail in use.trails):
            return training
    return None


def is_made_with(evidence: Evidence, setting: Setting, value: Value) -> bool:
    """Whether the value is the setting, or the call or the arithmetic that made it was given that."""
    numbers = numbers_of(evidence)
    if (site := site_of(numbers.record, value)) is None:
        return False
    trails = list(numbers.trails(site))
    match site.node:
        case ast.Call() as call:
            trails += [trail for argument in arguments_of(call) for trail in numbers.trails(site.part(argument))]
            trails += [trail for use in argument_uses(numbers, site) for trail in use.trails]
        case ast.BinOp(left, _, right):
            trails += [trail for side in (left, right) for trail in numbers.trails(site.part(side))]
    return any(follows(evidence, setting, trail) for trail in trails)
