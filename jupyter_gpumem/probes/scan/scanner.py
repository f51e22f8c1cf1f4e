"""One scan of what holds memory, within a time budget: walks the roots, then the graphs behind them."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext

from jupyter_gpumem.model.evidence import Snapshot
from jupyter_gpumem.model.paths import Root
from jupyter_gpumem.probes.collector import collector_paused
from jupyter_gpumem.probes.frames import recent_tensors
from jupyter_gpumem.probes.frameworks.tensorflow.objects import mark_gradients
from jupyter_gpumem.probes.frameworks.torch.access import loaded_torch
from jupyter_gpumem.probes.frameworks.torch.graph import Graphs
from jupyter_gpumem.probes.scan.attribution import Attribution
from jupyter_gpumem.probes.scan.kinds import Form, Kinds
from jupyter_gpumem.probes.scan.ledger import Ledger
from jupyter_gpumem.probes.scan.walk import Walk

TEMPORARIES = Root("(values in flight)", "temporary")

# Of the budget, when each stage must be over. The rest is for adding up.
_OBJECTS_UNTIL = 0.45
_GRAPHS_UNTIL = 0.7
_MOST_GRAPH_HOLDERS = 1024


def scan(
    roots: Sequence[tuple[Root, object]],
    *,
    budget_s: float,
    thorough: bool = False,
    in_flight: bool = False,
) -> Snapshot:
    """What `roots` keep alive. Nothing in the result refers to a live object.

    The budget is this thread's CPU time, shared out in turns so that one huge object cannot hide its neighbours.
    `in_flight` adds tensors that have no name yet.
    """
    torch = loaded_torch()
    started = time.thread_time()
    with collector_paused(), torch.no_overrides() if torch else nullcontext():
        recent = recent_tensors(torch) if torch and in_flight else []
        ledger, kinds = Ledger(), Kinds(torch)

        def walks(group: Iterable[tuple[Root, object]]) -> Iterator[Iterator[None]]:
            for root, value in group:
                if kinds.of(value).form is not Form.SKIP:
                    yield Walk(ledger, kinds, torch, thorough).run(root, value)

        deadline = started + budget_s * _OBJECTS_UNTIL
        complete = _take_turns(walks(it for it in roots if not it[0].is_pin), deadline)
        # Later, so that small objects count for the user's variable and not for IPython's cache.
        complete &= _take_turns(walks(it for it in roots if it[0].is_pin), deadline + budget_s * 0.05)

        mark_gradients(ledger)

        graphs = None
        if torch:
            graphs = Graphs(ledger, kinds, torch)
            holding = [tally for tally in ledger.tallies if tally.tips]
            for tally in holding[_MOST_GRAPH_HOLDERS:]:
                complete, tally.tips = False, []
            deadline = started + budget_s * _GRAPHS_UNTIL
            complete &= _take_turns((graphs.run(tally.tips) for tally in holding), deadline)
            unnamed = [it for it in recent if id(it) not in ledger.tensors and graphs.index(torch.grad_fn(it)) is None]
            if unnamed and complete:
                complete &= _take_turns(walks([(TEMPORARIES, unnamed)]), deadline)
                in_flight_tally = ledger.tallies[-1]
                complete &= _take_turns([graphs.run(in_flight_tally.tips)], deadline)
                # A tensor that only a graph keeps still has its Python object, so it is among the recent ones.
                for address in graphs.saver:
                    in_flight_tally.blocks.pop(address, None)
            torch.forget()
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
