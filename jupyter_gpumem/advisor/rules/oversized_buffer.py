"""A bounded or preallocated buffer cannot fit when it is full.

## Why it costs memory

A deque with `maxlen` grows until it has that many items. An array from `np.zeros` or `np.empty` takes no RAM until each
page is first written. So a short trial runs well, and the kernel dies hours into the real run.

## Example

```python
memory = deque(maxlen=1_000_000)
memory.append((state / 255.0, action, reward))   # 220 KiB each
```

## Fix

Lower the capacity to what fits, or store each item in a narrower type: keep frames as uint8, and divide by 255 only
when you draw a batch. The capacity that is offered takes at most half of the room that is left.

## When results change

A smaller buffer forgets sooner, which changes what an agent learns from. Converting later changes nothing.
There is no edit where the same number also sets something else, such as the number of steps, or where an array's index
does not start over at that number.

## False alarms

The run may be too short ever to fill the buffer, and later items may be smaller than the first. An array may be meant
to stay mostly empty. A list that your code bounds by itself is not recognised.
"""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.analyses.value_uses import Use, Uses, uses_in
from jupyter_gpumem.advisor.fixes.arguments import replace_node
from jupyter_gpumem.advisor.fixes.draft import Draft
from jupyter_gpumem.advisor.flow.program import locate
from jupyter_gpumem.advisor.flow.values import Place
from jupyter_gpumem.advisor.phrases import function_of, named
from jupyter_gpumem.advisor.proof.conditions import change, doubt, offer
from jupyter_gpumem.advisor.proof.obstacles import line_of
from jupyter_gpumem.advisor.rule import LEAK, Claim, Rule
from jupyter_gpumem.advisor.source.rewrite import CannotRewrite
from jupyter_gpumem.advisor.source.syntax import argument, is_call_of
from jupyter_gpumem.model.evidence import main_device
from jupyter_gpumem.model.holdings import Holding, common_path
from jupyter_gpumem.model.report import RAM, Finding, Fix
from jupyter_gpumem.model.sizes import MIB, format_size, on_device

CODE = "oversized-buffer"

_FEWEST_ITEMS = 8


@dataclass(frozen=True)
class Buffer:
    members: dict[int, Holding]  # several arrays of one length, for a ring with a field in each
    device: str
    capacity: int
    bytes: int
    full_bytes: int

    @property
    def lead(self) -> Holding:
        return max(self.members.values(), key=lambda holding: holding.untouched_bytes)


def check(evidence: Evidence) -> Iterator[Claim]:
    for buffer in (*_deques(evidence), *_rings(evidence)):
        usage = evidence.memory.get(buffer.device)
        if usage and usage.limit and usage.after is not None:
            room = usage.limit - usage.after - (usage.children or 0) + buffer.bytes
            if buffer.full_bytes > room > 0 and buffer.full_bytes - buffer.bytes >= evidence.warn_above:
                yield Claim(_finding(buffer, room, usage.limit, evidence), frozenset(buffer.members))


def _deques(evidence: Evidence) -> Iterator[Buffer]:
    snapshot = evidence.snapshot
    for at, holding in enumerate(snapshot.holdings):
        if holding.capacity and _FEWEST_ITEMS <= (holding.length or 0) < holding.capacity and _is_users(holding) and not holding.graph:
            device = main_device(holding.owned)
            parts = [part for part in snapshot.parts if at in part.holders and part.device == device]
            size = sum(part.bytes for part in parts)
            # One large object that the items share or view is there only once.
            size -= sum(block for part in parts for block in part.blocks.values() if 4 * block > size)
            if size >= MIB:
                yield Buffer({at: holding}, device, holding.capacity, size, size * holding.capacity // (holding.length or 1))


def _rings(evidence: Evidence) -> Iterator[Buffer]:
    groups: defaultdict[object, dict[int, Holding]] = defaultdict(dict)
    seen: set[int] = set()
    for at, holding in enumerate(evidence.snapshot.holdings):
        is_array = holding.length is None and holding.capacity and holding.identity not in seen and not holding.view_kinds
        if is_array and holding.untouched_bytes > holding.owned_bytes and _is_users(holding):
            groups[holding.capacity][at] = holding
            seen.add(holding.identity)
    for members in groups.values():
        size, capacity = sum(member.owned_bytes for member in members.values()), next(iter(members.values())).capacity or 1
        if size >= MIB:  # filling has begun
            yield Buffer(members, RAM, capacity, size, size + sum(member.untouched_bytes for member in members.values()))


def _is_users(holding: Holding) -> bool:
    return holding.root.kind in ("global", "local", "module") and not holding.is_error


def _finding(buffer: Buffer, room: int, limit: int, evidence: Evidence) -> Finding:
    lead, item_bytes = buffer.lead, buffer.full_bytes / buffer.capacity
    path = common_path([lead, *buffer.members.values()])
    others = list(dict.fromkeys(member.root.name for member in buffer.members.values() if member.root != lead.root))
    subject = named(lead, path) + "".join(f" with `{name}`" for name in others[:1])
    unit = "row" if lead.length is None else "item"
    why = (
        f"Each {unit} takes about {format_size(round(item_bytes))},"
        f" so memory ends at about {unit} {_rounded(room / item_bytes, 2):,}"
        f" of {buffer.capacity:,}." + " Pages that have not been written take no RAM yet." * (lead.length is None)
    )
    site = _capacity_site(lead, buffer.capacity, evidence)
    narrower = "Store each item in a narrower type, such as frames as uint8, and convert them when you draw a batch"
    return Finding(
        CODE,
        "warning",
        f"{subject} will take {format_size(buffer.full_bytes)} {on_device(buffer.device)} when it is full,"
        f" and the limit is {format_size(limit)}",
        why,
        buffer.bytes,
        buffer.device,
        path,
        locate(*site) if site else None,
        fixes=(
            _lower(site, _rounded(room / 2 / item_bytes, 1), evidence, is_ring=lead.length is None),
            offer(narrower, doubt("they stay the same if that type holds every value")),
        ),
        function=function_of(lead),
        other_holders=tuple(others[:1]),
    )


def _rounded(number: float, digits: int) -> int:
    """Down, to so many significant digits."""
    unit: int = 10 ** max(0, len(str(int(number))) - digits)
    return max(1, int(number) // unit * unit)


def _capacity_site(holding: Holding, capacity: int, evidence: Evidence) -> tuple[Place, ast.expr] | None:
    """Where the capacity is written as a number, or else the argument that passes it."""
    record = evidence.program.record
    made = (value for start in evidence.program.candidates(holding, evidence.snapshot.stack) for value in start.objects)
    for value in (value for value in made if isinstance(value.node, ast.Call) and value.place):
        assert isinstance(value.node, ast.Call) and value.place
        given = (
            argument(value.node, 1, "maxlen") if is_call_of(value.node, "deque") else argument(value.node, 0, "shape")
        )
        given = given.elts[0] if isinstance(given, (ast.Tuple, ast.List)) and given.elts else given
        if given is None:
            continue
        sources = [source for found in record.values.get(given, ())[-1:] for source in (found, *found.objects)]
        if written := next((record.numbers[source] for source in sources if source in record.numbers), None):
            return (written[1], written[0]) if written[0].value == capacity else None
        # Such as `10**6` or `int(1e6)`, at the place where it was computed.
        computed = next((source for source in sources if _is_arithmetic(source.node) and source.place), None)
        if computed and computed.place and isinstance(computed.node, ast.expr):
            return computed.place, computed.node
        return value.place, given
    return None


def _is_arithmetic(node: ast.AST | None) -> bool:
    """On numbers alone."""
    return isinstance(node, ast.expr) and all(part.id == "int" for part in ast.walk(node) if isinstance(part, ast.Name))


def _require_only_a_capacity(number: ast.expr, evidence: Evidence, is_ring: bool) -> None:
    """It may also be the number of steps. And an array that is not written in a circle would be too short."""
    uses = uses_in(evidence)
    found, wraps = uses.of_expression(number), False
    for use in (use for use in found if not use.is_inside):
        match use.parent:
            case ast.BinOp(_, ast.Mod(), divisor) | ast.AugAssign(_, ast.Mod(), divisor) if divisor is use.node:
                wraps = True
            case ast.Compare() if not isinstance(use.place.stmt, ast.While):
                wraps = wraps or _starts_over(use.place.stmt)
            case ast.FormattedValue() | ast.Call(ast.Name("min" | "print")):
                pass
            case _ if not _is_a_size(use, uses):
                raise CannotRewrite(f"{line_of(use.place, use.node)} uses that number for something else")
    if is_ring and not wraps:
        raise CannotRewrite("the source does not show that writing starts over at that capacity, as with `% capacity`")


def _starts_over(statement: ast.stmt) -> bool:
    """As in `if self.at == self.capacity: self.at = 0`."""
    return isinstance(statement, ast.If) and any(ast.unparse(inner).endswith(" = 0") for inner in statement.body)


def _is_a_size(use: Use, uses: Uses) -> bool:
    around = use.parent
    while isinstance(around, (ast.keyword, ast.Tuple, ast.List)) and (above := uses.parent(around)):
        around = above
    return is_call_of(around, "deque", "empty", "full", "ones", "zeros")


def _lower(site: tuple[Place, ast.expr] | None, capacity: int, evidence: Evidence, is_ring: bool) -> Fix:
    title, condition = f"Lower the capacity to {capacity:,}", change("the buffer forgets sooner")
    try:
        if site is None or not _is_arithmetic(site[1]):
            raise CannotRewrite("the source does not show where the capacity is set")
        _require_only_a_capacity(site[1], evidence, is_ring)
        replace_node((draft := Draft(evidence)).at(site[0]), site[1], f"{capacity:_}")
        return draft.fix(title, condition, in_place=[])
    except CannotRewrite as refusal:
        return offer(title, condition, refusal=refusal)


RULE = Rule(CODE, check, LEAK, order=65)
