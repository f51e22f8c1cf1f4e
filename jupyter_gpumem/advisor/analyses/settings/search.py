"""Finds the setting that gave the failed code its batch. It has that value, and lies on the way to that code."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass

from jupyter_gpumem.advisor.analyses.evidence import Evidence, once
from jupyter_gpumem.advisor.analyses.failure import Stop, stops
from jupyter_gpumem.advisor.analyses.settings.numbers import Numbers
from jupyter_gpumem.advisor.analyses.settings.paths import Path
from jupyter_gpumem.advisor.analyses.settings.trails import NumberTrail, Site, site_of
from jupyter_gpumem.advisor.analyses.settings.uses import SizeUse, UseKind
from jupyter_gpumem.advisor.flow.program import is_running
from jupyter_gpumem.advisor.flow.values import Data, Instance, Place
from jupyter_gpumem.advisor.source.syntax import is_call_of, last_name, nodes_of, own_expressions, words
from jupyter_gpumem.model.facts.jobs import Training
from jupyter_gpumem.model.facts.operands import LibraryCall

Loop = ast.For | ast.While

_REARRANGES = words("""
    cat concat concatenate flatten flatten_ permute rearrange repeat repeat_interleave reshape squeeze stack t transpose
    unfold view vstack
""")
_LIGHTNINGS_STEPS = {"training_step": "train", "validation_step": "val", "test_step": "test", "predict_step": "predict"}


@dataclass(frozen=True, eq=False)
class Setting:
    size: int  # as it is set; the batch that failed may be a shorter last one
    uses: tuple[SizeUse, ...]  # more than one for `zip(sources, targets)`
    trails: tuple[NumberTrail, ...]  # those of their trails that come to that size
    path: Path

    @property
    def kind(self) -> UseKind:
        return self.uses[0].kind

    @property
    def counts_results(self) -> bool:
        """Whether a lower one gives fewer results, and not the same in more batches."""
        return self.kind in (UseKind.COUNT, UseKind.DRAW) or self.path.is_taken_once


def setting_for(evidence: Evidence, size: int, *, is_certain: bool = False) -> Setting | None:
    """`is_certain` says that the size was read from the live loader, and not from a tensor's shape."""
    if size < 2:
        return None
    for kind in UseKind:
        for path in paths_to_failure(evidence):
            if setting := _setting_on(evidence, path, kind, size, is_certain=is_certain):
                return setting
    if not is_certain:
        return None
    return _set_out_of_sight(evidence, size) or _passed_by_position(evidence, size)


def _setting_on(evidence: Evidence, path: Path, kind: UseKind, size: int, *, is_certain: bool) -> Setting | None:
    uses = [use for use in _usable(evidence, path) if use.kind == kind]
    trails = {use: [trail for trail in use.trails if trail.size == size] for use in uses}
    if not any(trails.values()):
        trails = {use: _unknown_but_shown(evidence, use, size, is_certain=is_certain) for use in uses}
    matching = tuple(use for use in uses if trails[use])
    if not matching:
        return None
    distinct = dict.fromkeys(trail for use in matching for trail in trails[use])
    return Setting(size, matching, tuple(distinct), path)


def _failed_loop_path(evidence: Evidence) -> Path | None:
    return next((path for path in paths_to_failure(evidence) if path.is_from_a_loop), None)


def _set_out_of_sight(evidence: Evidence, size: int) -> Setting | None:
    """The failed loop's loader has another size than its source shows. Code that was not followed has changed it."""
    if (path := _failed_loop_path(evidence)) is None:
        return None
    uses = [use for use in path.uses if use.kind == UseKind.ARGUMENT]
    if len({use.site.node for use in uses}) != 1 or not is_call_of(uses[0].site.node, "DataLoader"):
        return None
    first = uses[0].trails[0].links[0]
    if isinstance(first.site.node, ast.Constant):
        return None
    return Setting(size, (uses[0],), (NumberTrail.of(first._replace(size=None)),), path)


def _passed_by_position(evidence: Evidence, size: int) -> Setting | None:
    """A library that we do not know has made the failed loop's loader, and got that number once."""
    if (path := _failed_loop_path(evidence)) is None:
        return None
    record = evidence.program.record
    makers = (site_of(record, value) for value in path.reached if value.maker)
    maker = next(filter(None, makers), None)
    if maker is None or not isinstance(maker.node, ast.Call):
        return None
    numbers = Numbers(record)
    trails = [trail for given in maker.node.args for trail in numbers.trails(maker.part(given)) if trail.size == size]
    if len(trails) != 1:
        return None
    return Setting(size, (SizeUse(UseKind.ARGUMENT, maker, trails, numbers),), tuple(trails), path)


def nearest_size(evidence: Evidence) -> int | None:
    """The size of the batches that the failed code goes through, for when its input does not show that.

    A short last batch is such an input.
    """
    loop, call = batch_loop(evidence), evidence.facts.outermost
    is_drawn_by_library = call is not None and call.is_one_sample  # from the user's generator
    for path in paths_to_failure(evidence):
        for use in sorted(_usable(evidence, path), key=lambda use: use.kind):
            is_sliced_here = use.kind == UseKind.STRIDE and loop is not None and use.site.place.is_in(loop)
            is_running_here = path.is_from_a_loop or is_sliced_here or use.site.node in path.frames
            is_under_way = use.kind <= UseKind.DEFAULT and is_running_here
            sizes = {trail.size for trail in use.trails}
            if (is_under_way or is_drawn_by_library) and len(sizes) == 1 and _feeds_the_failure(evidence, use):
                return sizes.pop()
    return None


def is_beside_the_loop(evidence: Evidence) -> bool:
    """Whether the failed call gets none of its loop's batches, like `model(X_test)` in a training loop."""
    uses = [use for path in paths_to_failure(evidence) if path.is_from_a_loop for use in path.uses]
    loaders = [use for use in uses if use.kind == UseKind.ARGUMENT]
    return bool(loaders) and not any(_feeds_the_failure(evidence, use) for use in loaders)


def _feeds_the_failure(evidence: Evidence, use: SizeUse) -> bool:
    return evidence.facts.phase != "forward" or _has(paths_to_failure(evidence)[0], use)


def _unknown_but_shown(evidence: Evidence, use: SizeUse, size: int, *, is_certain: bool) -> list[NumberTrail]:
    """The source does not show the number, as when it comes from a file. So the run must show that it has that size."""
    frame = _frames(evidence).get(use.site.node)
    if frame is not None:
        is_shown = frame.numbers.get(use.keyword) == size
    else:
        is_shown = use.kind in (UseKind.ARGUMENT, UseKind.DEFAULT) and (is_certain or _arrives_whole(evidence, use))
    found = []
    for trail in use.trails:
        if trail.size is None and trail.may_come_to(size) and (is_shown or size in _live_values(evidence, trail)):
            found.append(trail)
    return found


def _arrives_whole(evidence: Evidence, use: SizeUse) -> bool:
    """Whether the model gets the loader's batches as they are, so that its input has a row for each sample."""
    paths = paths_to_failure(evidence)
    loops = [path for path in paths if path.is_from_a_loop and _has(path, use)]
    on_the_way = (value for value in paths[0].reached if value.place and not value.place.scope.in_model)
    return (
        _has(paths[0], use)
        and len(loops) <= 1
        and not any(is_call_of(value.node, *_REARRANGES) for value in on_the_way)
    )


def _has(path: Path, use: SizeUse) -> bool:
    return any(other.site.node is use.site.node for other in path.uses)


def _live_values(evidence: Evidence, trail: NumberTrail) -> Iterator[object]:
    """What the failed frames show for the links that only pass the number on."""
    for link in trail.links:
        for stop in stops(evidence):
            if stop.frame.code.text == link.site.place.source.text:
                yield stop.variables.get(ast.unparse(link.site.node))
        if isinstance(link.site.node, ast.BinOp):
            return


def _usable(evidence: Evidence, path: Path) -> Iterator[SizeUse]:
    loop, call = batch_loop(evidence), evidence.facts.outermost
    for use in path.uses:
        place, frame = use.site.place, path.frames.get(use.site.node)
        is_drawn_anew = (loop and place.is_in(loop)) or place.scope.yielded or use.numbers.instance
        if use.kind == UseKind.DRAW and not is_drawn_anew:  # rows that are made once are the data set
            continue
        if frame and not frame.numbers and call and call.model.library == "keras":  # its data come in batches
            continue
        yield use


@once
def paths_to_failure(evidence: Evidence) -> list[Path]:
    """From the failed statement, then from its loop, and so on outwards. Last come the rest of the loops' bodies."""
    record = evidence.program.record
    numbers, paths, last = Numbers(record), [], []

    def path_from(statements: list[ast.stmt]) -> Path:
        is_from_a_loop = len(statements) == 1 and isinstance(statements[0], ast.For)
        path = Path(record=record, purpose=_purpose(evidence), frames=_frames(evidence), is_from_a_loop=is_from_a_loop)
        for node in (expression for statement in statements for expression in own_expressions(statement)):
            for place in running_places(evidence, node):
                path.follow_expression(numbers, Site(node, place))
        return path

    for stop in reversed(_outer_stops(evidence)):
        loops = [statement for statement in reversed(stop.statements) if isinstance(statement, Loop)]
        paths += [path_from([statement]) for statement in dict.fromkeys([stop.statement, *loops])]
        last += [path_from(nodes_of(ast.stmt, loop)) for loop in loops[:1]]
    return [*paths, *last]


def running_places(evidence: Evidence, node: ast.expr) -> list[Place]:
    """The evaluations of an expression that belong to the failed call of its function."""
    stack = evidence.snapshot.stack
    places = list(evidence.program.record.values_at.get(node, ()))
    running = [
        place
        for place in places
        if all(is_running(outer, stack) for outer in place.chain() if outer.scope != place.scope)
    ]
    places = running or places
    return [place for place in places if place.top.code is places[-1].top.code]


def batch_loop(evidence: Evidence) -> Loop | None:
    """The innermost loop around the failed call of a model."""
    statements = [statement for stop in _outer_stops(evidence) for statement in stop.statements]
    return next((statement for statement in reversed(statements) if isinstance(statement, Loop)), None)


def _outer_stops(evidence: Evidence) -> list[Stop]:
    return [stop for stop in stops(evidence) if stop.frame in evidence.outer_frames]


def _purpose(evidence: Evidence) -> str | None:
    facts = evidence.facts
    for frame in evidence.snapshot.stack:
        if frame.function in _LIGHTNINGS_STEPS:
            return _LIGHTNINGS_STEPS[frame.function]
    if isinstance(facts.job, Training) or facts.phase in ("backward", "optimizer") or facts.builds_graph:
        return "train"
    # A first layer that fails leaves no graph to see.
    is_trained = any(stop.statement in evidence.program.training_statements for stop in _outer_stops(evidence)[-1:])
    return "train" if is_trained and facts.outermost and facts.outermost.model.is_training else None


@once
def _frames(evidence: Evidence) -> dict[ast.AST, LibraryCall]:
    """The call in the user's last line that has failed inside a library, with its frame there."""
    frame = next((call for call in evidence.facts.operands.calls if call.parameters), None)  # a decorator's has none
    if frame is None or not stops(evidence):
        return {}
    written = nodes_of(ast.Call, own_expressions(stops(evidence)[-1].statement))
    if frame.function == "__call__":
        written = [call for call in written if _is_an_object(evidence, call.func)]
    else:
        written = [call for call in written if last_name(call) == frame.function]
    span = evidence.facts.span
    exact = [call for call in written if span and (call.end_lineno, call.end_col_offset) == span[2:]]
    return dict.fromkeys((exact or written)[:1], frame)


def _is_an_object(evidence: Evidence, callee: ast.expr) -> bool:
    """True for a pipeline that is called, and False for a function or a class such as `list`."""
    owner = callee.value if isinstance(callee, ast.Attribute) else callee
    values = evidence.program.record.latest(owner)
    return any(isinstance(target, (Data, Instance)) for value in values for target in value.objects)
