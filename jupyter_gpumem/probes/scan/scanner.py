"""One scan of what holds memory, within a time budget: walks the roots, then the graphs behind them."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace

from jupyter_gpumem.model.evidence import Cycle, Snapshot
from jupyter_gpumem.model.paths import TEMPORARIES, Root, path_text
from jupyter_gpumem.probes import clock
from jupyter_gpumem.probes.scan.attribution import Attribution
from jupyter_gpumem.probes.scan.buffers import settle
from jupyter_gpumem.probes.scan.cycles.search import find_cycles
from jupyter_gpumem.probes.scan.graphs import Graphs
from jupyter_gpumem.probes.scan.kinds import Form
from jupyter_gpumem.probes.scan.ledger import Ledger
from jupyter_gpumem.probes.scan.models import sole_models
from jupyter_gpumem.probes.scan.piles.tallies import Candidate, mark, read_apart, walks_of
from jupyter_gpumem.probes.scan.reader import Reader, graphs_for, kinds_for
from jupyter_gpumem.probes.scan.walk import Walk
from jupyter_gpumem.probes.scan_thread import stop_if_cancelled

# Shares of the budget: when each stage must be over, or how long it may take. The rest is for adding up.
_FIRST_ROOTS_UNTIL = 0.3
_OBJECTS_UNTIL = 0.45
_PINS_SHARE = 0.05
_PILES_SHARE = 0.3
_GRAPHS_UNTIL = 0.7
# For this long past a stage's end, a task still gets one whole turn. After that it gets only its first step.
_GRACE_S = 0.05
_MOST_GRAPH_HOLDERS = 1024
_AMPLE_BUDGET_S = 1.0

Task = Iterator[None]
Roots = Sequence[tuple[Root, object]]


def scan(
    roots: Roots,
    readers: Sequence[Reader],
    *,
    budget_s: float,
    thorough: bool = False,
    first: Collection[str] = (),
    is_partial: bool = False,
    in_flight: bool = False,
    rescued: list[object] | None = None,
    wants_cycles: Callable[[Snapshot], bool] | None = None,
    piles: Sequence[Candidate] = (),
    reached: set[int] | None = None,
) -> Snapshot:
    """What `roots` keep alive. Nothing in the result refers to a live object. Run it with `on_scan_thread`.

    The budget is this thread's CPU time, shared out in turns so that one huge object cannot hide its neighbours. Locals
    and the names in `first` have a head start. `in_flight` adds tensors that have no name yet. A list given as
    `rescued` gets the objects that the snapshot's `sole_models` stand for. `wants_cycles` judges from what the roots
    reach whether to search the rest. Each of `piles` gets a holding of its own. A set given as `reached` gets the ids
    of the tensors that were met. `is_partial` says that `roots` are only some of them.
    """
    started = clock.thread_time()
    with ExitStack() as entered:
        for reader in readers:
            entered.enter_context(reader.reading())
        recent = [tensor for reader in readers for tensor in reader.recent_tensors()] if in_flight else []
        stages = _Stages(readers, started, budget_s, first, thorough=thorough)
        stages.walk_objects(roots, piles, is_rescue=rescued is not None)
        ledger = stages.ledger

        for reader in readers:
            reader.assign_roles(ledger)
        settle(ledger)
        mark(piles, ledger)

        if graphs := graphs_for(readers, ledger, stages.kinds):
            entered.callback(graphs.leave, is_whole=False)
            stages.walk_graphs(graphs, recent)

        truncated = is_partial or not stages.is_complete
        is_readable = graphs is None or not graphs.unread
        deadline = started + budget_s
        snapshot = Attribution(ledger, graphs, deadline).snapshot(truncated=truncated, saved_is_known=is_readable)
        if not truncated and wants_cycles and wants_cycles(snapshot):
            snapshot = replace(snapshot, cycles=stages.search_cycles(graphs))
        if reached is not None:
            reached.update(ledger.tensors)
        snapshot = _with_sole_models(snapshot, ledger, rescued)
        return replace(snapshot, unfinished=frozenset(path_text(root, ()) for root in stages.unfinished))


class _Stages:
    """The walks of one scan, each within its share of the budget. It refers to live objects."""

    def __init__(
        self, readers: Sequence[Reader], started: float, budget_s: float, first: Collection[str], *, thorough: bool
    ) -> None:
        self._readers, self._started, self._budget_s = readers, started, budget_s
        self._first, self._thorough = first, thorough
        self.ledger, self.kinds = Ledger(), kinds_for(readers)
        self.is_complete = True
        self.unfinished: set[Root] = set()
        self._root_of: dict[Task, Root] = {}
        self._named_tensors = self.ledger.tensors  # the ids of those that a root reaches
        self._in_flight: list[object] = []  # the recent tensors that neither a root nor a graph reaches

    def walk_objects(self, roots: Roots, piles: Sequence[Candidate], *, is_rescue: bool) -> None:
        left = self._walk_variables([entry for entry in roots if not entry[0].is_pin])
        # The pins come later, so that small objects count for the user's variable and not for IPython's cache.
        left += self._walk_pins(roots, piles, share=1 if is_rescue else _PINS_SHARE)
        if piles:
            tasks = walks_of(piles, self.ledger, self._readers)
            self._root_of.update(tasks)
            left += _take_turns(list(tasks), clock.thread_time() + self._budget_s * _PILES_SHARE)
        self.unfinished = {self._root_of[task] for task in left}
        self.is_complete = not left

    def walk_graphs(self, graphs: Graphs, recent: list[object]) -> None:
        holders = [tally for tally in self.ledger.tallies if tally.tips]
        for tally in holders[_MOST_GRAPH_HOLDERS:]:
            tally.tips = []
            self.is_complete = False
        least_s = self._budget_s * (_GRAPHS_UNTIL - _OBJECTS_UNTIL - _PINS_SHARE)
        deadline = max(self._time_at(_GRAPHS_UNTIL), clock.thread_time() + least_s)
        self._finish([graphs.run(tally.tips) for tally in holders], deadline)

        known = self.ledger.tensors
        self._in_flight = [tensor for tensor in recent if id(tensor) not in known and not graphs.has_node_of(tensor)]
        if self._in_flight and self.is_complete:
            self._walk_in_flight(graphs, deadline)
        graphs.leave(is_whole=self.is_complete)
        if not self.is_complete:
            # Graphs share their nodes, so any of them may go on where another's walk has stopped.
            self.unfinished.update(tally.root for tally in holders)

    def search_cycles(self, graphs: Graphs | None) -> tuple[Cycle, ...]:
        named = (tally for tally in self.ledger.tallies if tally.root != TEMPORARIES)
        blocks = {address for tally in named for address in tally.blocks}
        if graphs:
            blocks.update(*graphs.saved.values())
        return find_cycles(self.ledger, self._named_tensors, blocks, self.kinds, self._readers)

    def _walk_variables(self, variables: Roots) -> deque[Task]:
        """Gives the walks that did not finish."""
        early = self._walks(entry for entry in variables if self._has_head_start(entry[0]))
        left = _take_turns(early, self._time_at(_FIRST_ROOTS_UNTIL))
        others = self._walks(entry for entry in variables if not self._has_head_start(entry[0]))
        return _take_turns(others, self._time_at(_OBJECTS_UNTIL), begun=left)

    def _has_head_start(self, root: Root) -> bool:
        return root.kind == "local" or root.name in self._first

    def _walk_pins(self, roots: Roots, piles: Sequence[Candidate], share: float) -> deque[Task]:
        """Gives the walks that did not finish."""
        deadline = max(self._time_at(_OBJECTS_UNTIL), clock.thread_time()) + self._budget_s * share
        outputs = self._walks(entry for entry in roots if entry[0].kind == "output")
        frames = self._walks((entry for entry in roots if entry[0].kind == "traceback"), left_out=read_apart(piles))
        return _take_turns([*outputs, *frames], deadline)

    def _walk_in_flight(self, graphs: Graphs, deadline: float) -> None:
        self._named_tensors = set(self.ledger.tensors)
        self._finish(self._walks([(TEMPORARIES, self._in_flight)]), deadline)
        tally = self.ledger.tallies[-1]
        self._finish([graphs.run(tally.tips)], deadline)
        # A tensor that only a graph keeps still has its Python object, so it is among the recent ones.
        for address in graphs.saver:
            tally.blocks.pop(address, None)

    def _walks(self, roots: Iterable[tuple[Root, object]], left_out: Collection[int] = ()) -> list[Task]:
        is_ample = self._budget_s >= _AMPLE_BUDGET_S
        tasks = []
        for root, value in roots:
            if self.kinds.of(value).form is Form.SKIP or id(value) in left_out:
                continue
            is_fresh = is_ample and root.name in self._first
            walk = Walk(self.ledger, self.kinds, thorough=self._thorough, is_fresh=is_fresh, left_out=left_out)
            task = walk.run(root, value)
            self._root_of[task] = root
            tasks.append(task)
        return tasks

    def _finish(self, tasks: list[Task], deadline: float) -> None:
        if _take_turns(tasks, deadline):
            self.is_complete = False

    def _time_at(self, share: float) -> float:
        """When that share of the budget is used up."""
        return self._started + self._budget_s * share


def _with_sole_models(snapshot: Snapshot, ledger: Ledger, rescued: list[object] | None) -> Snapshot:
    sole = sole_models(ledger, truncated=snapshot.truncated)
    if rescued is not None:
        rescued += [model for _, model in sole]
    return replace(snapshot, sole_models=tuple(record for record, _ in sole))


def _take_turns(tasks: list[Task], deadline: float, begun: Iterable[Task] = ()) -> deque[Task]:
    """Advance the tasks in turn, and give those that did not finish in time. A task's first step is a short one."""
    fresh = deque(filter(_advance, tasks))
    waiting = deque(begun)
    last_chance = max(deadline, clock.thread_time()) + _GRACE_S
    while fresh and clock.thread_time() < last_chance:
        if _advance(task := fresh.popleft()):
            waiting.append(task)
    while waiting and clock.thread_time() < deadline:
        if _advance(task := waiting.popleft()):
            waiting.append(task)
    return fresh + waiting


def _advance(task: Task) -> bool:
    """Whether it has more to do."""
    stop_if_cancelled()
    return next(task, task) is None
