"""One scan of what holds memory, within a time budget: walks the roots, then the graphs behind them."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack

from jupyter_gpumem.model.evidence import Snapshot
from jupyter_gpumem.model.paths import TEMPORARIES, Root
from jupyter_gpumem.probes.collector import collector_paused
from jupyter_gpumem.probes.scan.attribution import Attribution
from jupyter_gpumem.probes.scan.kinds import Form, Kinds
from jupyter_gpumem.probes.scan.ledger import Ledger
from jupyter_gpumem.probes.scan.reader import Reader
from jupyter_gpumem.probes.scan.walk import Walk

# Of the budget, when each stage must be over. The rest is for adding up.
_OBJECTS_UNTIL = 0.45
_GRAPHS_UNTIL = 0.7
_MOST_GRAPH_HOLDERS = 1024


def scan(
    roots: Sequence[tuple[Root, object]],
    readers: Sequence[Reader],
    *,
    budget_s: float,
    thorough: bool = False,
    in_flight: bool = False,
) -> Snapshot:
    """What `roots` keep alive. Nothing in the result refers to a live object.

    The budget is this thread's CPU time, shared out in turns so that one huge object cannot hide its neighbours.
    `in_flight` adds tensors that have no name yet.
    """
    started = time.thread_time()
    with collector_paused(), ExitStack() as entered:
        for reader in readers:
            entered.enter_context(reader.reading())
        recent = [it for reader in readers for it in reader.recent_tensors()] if in_flight else []
        ledger, kinds = Ledger(), Kinds(it for reader in readers for it in reader.types())

        def walks(group: Iterable[tuple[Root, object]]) -> Iterator[Iterator[None]]:
            for root, value in group:
                if kinds.of(value).form is not Form.SKIP:
                    yield Walk(ledger, kinds, thorough).run(root, value)

        deadline = started + budget_s * _OBJECTS_UNTIL
        complete = _take_turns(walks(it for it in roots if not it[0].is_pin), deadline)
        # Later, so that small objects count for the user's variable and not for IPython's cache.
        complete &= _take_turns(walks(it for it in roots if it[0].is_pin), deadline + budget_s * 0.05)

        for reader in readers:
            reader.assign_roles(ledger)

        graphs = next(filter(None, (reader.graphs(ledger, kinds) for reader in readers)), None)
        if graphs:
            holding = [tally for tally in ledger.tallies if tally.tips]
            for tally in holding[_MOST_GRAPH_HOLDERS:]:
                complete, tally.tips = False, []
            deadline = started + budget_s * _GRAPHS_UNTIL
            complete &= _take_turns((graphs.run(tally.tips) for tally in holding), deadline)
            unnamed = [it for it in recent if id(it) not in ledger.tensors and not graphs.has_node_of(it)]
            if unnamed and complete:
                complete &= _take_turns(walks([(TEMPORARIES, unnamed)]), deadline)
                in_flight_tally = ledger.tallies[-1]
                complete &= _take_turns([graphs.run(in_flight_tally.tips)], deadline)
                # A tensor that only a graph keeps still has its Python object, so it is among the recent ones.
                for address in graphs.saver:
                    in_flight_tally.blocks.pop(address, None)
        readable = graphs is None or not graphs.unread
        return Attribution(ledger, graphs, started + budget_s).snapshot(not complete, readable)


def _take_turns(tasks: Iterable[Iterator[None]], deadline: float) -> bool:
    """Advance the tasks in turn, and say whether all were finished in time. Each gets at least one turn."""
    waiting = deque(task for task in tasks if next(task, _DONE) is not _DONE)
    while waiting and time.thread_time() < deadline:
        task = waiting.popleft()
        if next(task, _DONE) is not _DONE:
            waiting.append(task)
    return not waiting


_DONE = object()
