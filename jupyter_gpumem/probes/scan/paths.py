"""Spells out how an object leads to given blocks of memory, by scanning its parts one level at a time."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from jupyter_gpumem.model.paths import Root, Step
from jupyter_gpumem.probes import clock
from jupyter_gpumem.probes.scan.kinds import Form, Kinds, variables_of
from jupyter_gpumem.probes.scan.reader import Reader
from jupyter_gpumem.probes.scan.scanner import scan

_LONGEST_PATH = 6
_MOST_ITEMS = 8  # a longer container is named as a whole


class Routes(NamedTuple):
    found: list[tuple[tuple[Step, ...], int]]  # each path with its bytes
    truncated: bool  # the time ran out, so some may be missing or end early


def routes(value: object, addresses: Collection[int], readers: Sequence[Reader], budget_s: float) -> Routes:
    """The paths below `value`. One ends at a model, an array, or where no name goes further."""
    deadline, kinds = (
        clock.thread_time() + budget_s,
        Kinds(library_type for reader in readers for library_type in reader.types()),
    )
    found, truncated = [], False
    pending: deque[tuple[tuple[Step, ...], object, int]] = deque([((), value, 0)])
    seen = {id(value)}
    while pending:
        steps, current, size = pending.popleft()
        left_s = deadline - clock.thread_time()
        parts = _named_parts(current, kinds) if len(steps) < _LONGEST_PATH else []
        parts = [(step, part) for step, part in parts if id(part) not in seen]
        reach: Counter[int] = Counter()
        if parts and left_s <= 0:
            truncated = True
        elif parts:
            snapshot = scan(
                [(Root(str(at)), part) for at, (_, part) in enumerate(parts)], readers, budget_s=left_s, thorough=True
            )
            truncated |= snapshot.truncated
            for part in snapshot.parts:
                if shared := sum(block for at, block in part.blocks.items() if at in addresses):
                    reach.update(
                        dict.fromkeys({int(snapshot.holdings[holder].root.name) for holder in part.holders}, shared)
                    )
        # Every item of a list of weights would be a path, and the list says as much.
        is_list_of_arrays = all(kinds.of(parts[at][1]).form in (Form.TENSOR, Form.ARRAY) for at in reach)
        if not reach or (is_list_of_arrays and len(reach) > 1 and kinds.of(current).form is Form.COLLECTION):
            found += [(steps, size)] * bool(steps)
            continue
        seen.update(id(parts[at][1]) for at in reach)
        pending += [((*steps, parts[at][0]), parts[at][1], shared) for at, shared in reach.most_common()]
    return Routes(found, truncated)


def _named_parts(value: Any, kinds: Kinds) -> list[tuple[Step, object]]:
    kind = kinds.of(value)
    if kind.form in (Form.OBJECT, Form.OPTIMIZER) and kind.name not in ("DataFrame", "Series"):
        return [(Step(True, name), member) for name, member in variables_of(value, kind).items() if type(name) is str]
    if kind.form is Form.MAPPING and all(type(key) in (str, int) for key in dict.keys(value)):
        is_record = dict.__len__(value) <= 4 * _MOST_ITEMS
        return [(Step(False, key), member) for key, member in dict.items(value)] if is_record else []
    if kind.base in (list, tuple) and kind.base.__len__(value) <= _MOST_ITEMS:
        return [(Step(False, at), member) for at, member in enumerate(kind.base.__iter__(value))]
    return []
