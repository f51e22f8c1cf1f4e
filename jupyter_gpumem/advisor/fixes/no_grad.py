"""Puts `torch.no_grad()` around forward passes, and around nothing that trains."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.analyses.failure import place_of
from jupyter_gpumem.advisor.analyses.graph_cases import Member
from jupyter_gpumem.advisor.fixes.draft import Draft
from jupyter_gpumem.advisor.flow.values import Place
from jupyter_gpumem.advisor.proof.gradients import (
    computed_by,
    graph_is_unused,
    hides_no_gradients,
    may_hide_gradients,
    shows_need_of_gradients,
)
from jupyter_gpumem.advisor.source.rewrite import CannotRewrite, Rewrite
from jupyter_gpumem.advisor.source.syntax import called_names, first_target, has_yield, is_call_of


class _Region(NamedTuple):
    place: Place
    statements: list[ast.stmt]  # consecutive ones, in the block of `place`


class _Places(NamedTuple):
    """In the cell that built the graphs: where the model runs, the loops around that, and where results are stored."""

    forwards: list[Place]
    loops: list[Place]
    keeps: list[Place]


def switch_off_gradients(draft: Draft, members: list[Member], name: str) -> None:
    """Around the whole loop if it can be, else around its statements that only evaluate. `name` is the holder."""
    evidence = draft.evidence
    regions = _widest_regions(evidence, _places_to_cover(members))
    computed = computed_by(evidence, {statement for region in regions for statement in region.statements})
    draft.conditions.append(graph_is_unused(evidence, name, computed))
    for place, statements in {region.statements[0]: region for region in regions}.values():
        draft.need(place, "torch")
        function = place.scope.function
        if function and any(map(has_yield, statements)):
            # A `with` around a `yield` would switch gradients off for the generator's caller too.
            draft.at(place).insert_before(function.place.stmt, "@torch.no_grad()")
        else:
            draft.at(place).wrap(statements, "with torch.no_grad():")


def _places_to_cover(members: list[Member]) -> _Places:
    origin = members[0].origin
    if origin is None:
        raise CannotRewrite("the source does not show where the graph was built")

    def in_cell(places: Iterable[Place | None]) -> list[Place]:
        return [place for place in places if place and place.top.code is origin.top.code]

    keeps = [keep for member in members for keep in member.keeps]
    forwards = in_cell(forward.place for member in members for forward in member.forwards)
    loops = in_cell(member.turn.place for member in members if member.turn)
    if not forwards and not loops:
        raise CannotRewrite("the graph was built in another cell")
    if not any(_runs_elsewhere(keep.node, keep.place.stmt) for keep in keeps):
        return _Places(forwards, loops, keeps=in_cell(keep.place for keep in keeps))
    if any(forward.stmt is keep.place.stmt for forward in forwards for keep in keeps):
        raise CannotRewrite("a `with` here would be over before the model runs")
    return _Places(forwards, loops=[], keeps=[])


def _widest_regions(evidence: Evidence, places: _Places) -> list[_Region]:
    """The whole loop, or else the statements from the forward pass to the store, or else each forward pass alone."""
    if not places.forwards:
        return [_region(evidence, places.loops)]
    for others in (places.loops, places.keeps):
        with suppress(CannotRewrite):
            return [_region(evidence, [*places.forwards, *others])]
    return [_region(evidence, [forward]) for forward in places.forwards]


def wrap_statement(draft: Draft, statement: ast.stmt) -> None:
    """For a statement that has failed. Nothing is left of its graph, so the checks rest on the source alone."""
    evidence = draft.evidence
    place = place_of(evidence, statement)
    if "backward" in called_names(statement):
        raise CannotRewrite("that statement also trains")
    if obstacle := shows_need_of_gradients(evidence, place, [statement]):
        raise CannotRewrite(obstacle)
    target = first_target(statement)
    name = f"`{target}`" if target else "what the statement computes"
    draft.conditions.append(graph_is_unused(evidence, name, computed_by(evidence, [statement])))
    draft.conditions.append(hides_no_gradients(evidence, statement))
    draft.need(place, "torch")
    draft.at(place).wrap([statement], "with torch.no_grad():")


def _runs_elsewhere(node: ast.AST, statement: ast.stmt) -> bool:
    """Whether the loop runs later, as a stored generator does, or on other threads, as a pool's `map` does."""
    is_map = is_call_of(node, "map")
    if is_map and isinstance(getattr(node, "func", None), ast.Attribute):
        return True
    return (is_map or isinstance(node, ast.GeneratorExp)) and getattr(statement, "value", None) is node


def _region(evidence: Evidence, places: list[Place]) -> _Region:
    """The smallest run of statements that covers all `places` and never needs gradients."""
    refusals = []
    for place, statements in reversed(list(_covering_runs(places))):
        function = place.scope.function
        yields = function is not None and any(map(has_yield, statements))
        affected = function.node.body if function and yields and isinstance(function.node.body, list) else statements
        try:
            if obstacle := shows_need_of_gradients(evidence, place, affected) or may_hide_gradients(evidence, affected):
                raise CannotRewrite(obstacle)
            if evidence.program.is_displayed(statements[-1], place.code):
                raise CannotRewrite("the cell would no longer show the value of its last line")
            Rewrite(place.code).wrap(statements, "")
            return _Region(place, statements)
        except CannotRewrite as refusal:
            refusals.append(str(refusal))
    raise CannotRewrite(refusals[0] if refusals else "no statement of the notebook covers the forward pass")


def _covering_runs(places: list[Place]) -> Iterator[_Region]:
    """Outermost first: at each depth of blocks and calls that all `places` share, the statements that hold them."""
    chains = [list(map(_as_statement, place.chain()))[::-1] for place in places]
    for level in zip(*chains, strict=False):
        first = level[0]
        if first.scope.in_model or any(place.block is not first.block for place in level):
            return
        positions = [first.block.index(place.stmt) for place in level]
        statements = first.block[min(positions) : max(positions) + 1]
        # For a function that a library calls, the chain starts at its definition, where wrapping would do nothing.
        is_definition = isinstance(statements[0], (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef))
        is_only_supposed = first.scope.supposed and (first.scope.function is None or first.source is not first.code)
        if not is_definition and not is_only_supposed:
            yield _Region(first, statements)
        if len(statements) > 1:
            return


def _as_statement(place: Place) -> Place:
    """A lambda has no statement to wrap, so the one that calls it stands in."""
    scope = place.scope
    is_lambda = scope.function is not None and isinstance(scope.function.node, ast.Lambda)
    return _as_statement(scope.caller) if is_lambda and scope.caller and not scope.supposed else place
