"""One scan of what holds memory, within a time budget: walks the roots, then the graphs behind them."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace

from jupyter_gpumem.model.evidence import Snapshot
from jupyter_gpumem.model.paths import TEMPORARIES, Root, path_text
from jupyter_gpumem.probes import clock
from jupyter_gpumem.probes.scan.attribution import Attribution
from jupyter_gpumem.probes.scan.buffers import settle
from jupyter_gpumem.probes.scan.cycles.search import find_cycles
from jupyter_gpumem.probes.scan.kinds import Form, Kinds
from jupyter_gpumem.probes.scan.ledger import Ledger
from jupyter_gpumem.probes.scan.models import sole_models
from jupyter_gpumem.probes.scan.piles.tallies import Candidate, mark, read_apart, walks_of
from jupyter_gpumem.probes.scan.reader import Reader
from jupyter_gpumem.probes.scan.walk import Walk
from jupyter_gpumem.probes.scan_thread import stop_if_cancelled

# Of the budget, when each stage must be over. The rest is for adding up.
_FIRST_ROOTS_UNTIL = 0.3
_OBJECTS_UNTIL = 0.45
_PINS_SHARE = 0.05
_PILES_SHARE = 0.3
_GRAPHS_UNTIL = 0.7
_GRACE_S = (
    0.05  # past a stage's end, a task still gets one whole turn for this long, and after that only its first step
)
_MOST_GRAPH_HOLDERS = 1024
_AMPLE_BUDGET_S = 1.0

Task = Iterator[None]


def scan(
    roots: Sequence[tuple[Root, object]],
    readers: Sequence[Reader],
    *,
    budget_s: float,
    thorough: bool = False,
    first: Collection[str] = (),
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
    of the tensors that were met.
    """
    started = clock.thread_time()
    with ExitStack() as entered:
        for reader in readers:
            entered.enter_context(reader.reading())
        recent = [tensor for reader in readers for tensor in reader.recent_tensors()] if in_flight else []
        ledger, kinds = Ledger(), Kinds(library_type for reader in readers for library_type in reader.types())
        root_of: dict[Task, Root] = {}

        def walks(group: Iterable[tuple[Root, object]], left_out: Collection[int] = ()) -> list[Task]:
            is_ample = budget_s >= _AMPLE_BUDGET_S
            tasks = {
                Walk(ledger, kinds, thorough, is_ample and root.name in first, left_out).run(root, value): root
                for root, value in group
                if kinds.of(value).form is not Form.SKIP and id(value) not in left_out
            }
            root_of.update(tasks)
            return list(tasks)

        def is_first(root: Root) -> bool:
            return root.kind == "local" or root.name in first

        own = [root for root in roots if not root[0].is_pin]
        left = _take_turns(walks(entry for entry in own if is_first(entry[0])), started + budget_s * _FIRST_ROOTS_UNTIL)
        deadline = started + budget_s * _OBJECTS_UNTIL
        left = _take_turns(walks(entry for entry in own if not is_first(entry[0])), deadline, left)
        # Later, so that small objects count for the user's variable and not for IPython's cache.
        deadline = max(deadline, clock.thread_time()) + budget_s * (_PINS_SHARE if rescued is None else 1)
        outputs = walks(root for root in roots if root[0].kind == "output")
        frames = walks((root for root in roots if root[0].kind == "traceback"), left_out=read_apart(piles))
        left += _take_turns([*outputs, *frames], deadline)
        if piles:
            root_of.update(tasks := walks_of(piles, ledger, readers))
            left += _take_turns(list(tasks), clock.thread_time() + budget_s * _PILES_SHARE)
        unfinished = {root_of[task] for task in left}
        complete = not left

        for reader in readers:
            reader.assign_roles(ledger)
        settle(ledger)
        mark(piles, ledger)

        named_tensors = ledger.tensors
        graphs = next(filter(None, (reader.graphs(ledger, kinds) for reader in readers)), None)
        if graphs:
            holding = [tally for tally in ledger.tallies if tally.tips]
            for tally in holding[_MOST_GRAPH_HOLDERS:]:
                complete, tally.tips = False, []
            least_s = budget_s * (_GRAPHS_UNTIL - _OBJECTS_UNTIL - _PINS_SHARE)
            deadline = max(started + budget_s * _GRAPHS_UNTIL, clock.thread_time() + least_s)
            entered.callback(graphs.leave, is_whole=False)
            complete &= not _take_turns([graphs.run(tally.tips) for tally in holding], deadline)
            unnamed = [
                tensor for tensor in recent if id(tensor) not in ledger.tensors and not graphs.has_node_of(tensor)
            ]
            if unnamed and complete:
                named_tensors = set(ledger.tensors)
                complete &= not _take_turns(walks([(TEMPORARIES, unnamed)]), deadline)
                in_flight_tally = ledger.tallies[-1]
                complete &= not _take_turns([graphs.run(in_flight_tally.tips)], deadline)
                # A tensor that only a graph keeps still has its Python object, so it is among the recent ones.
                for address in graphs.saver:
                    in_flight_tally.blocks.pop(address, None)
            graphs.leave(is_whole=complete)
            if not complete:  # graphs share their nodes, so any of them may go on where another's walk has stopped
                unfinished.update(tally.root for tally in holding)
        readable = graphs is None or not graphs.unread
        snapshot = Attribution(ledger, graphs, started + budget_s).snapshot(not complete, readable)
        if complete and wants_cycles and wants_cycles(snapshot):
            named = (tally for tally in ledger.tallies if tally.root != TEMPORARIES)
            blocks = {at for tally in named for at in tally.blocks}.union(*(graphs.saved.values() if graphs else ()))
            snapshot = replace(snapshot, cycles=find_cycles(ledger, named_tensors, blocks, kinds, readers))
        if reached is not None:
            reached.update(ledger.tensors)
        sole = sole_models(ledger, not complete)
        if rescued is not None:
            rescued += [model for _, model in sole]
        paths = frozenset(path_text(root, ()) for root in unfinished)
        return replace(snapshot, sole_models=tuple(tally for tally, _ in sole), unfinished=paths)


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
