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
from typing import NamedTuple

from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.analyses.value_uses import Uses, ValueUse, uses_in
from jupyter_gpumem.advisor.fixes.arguments import replace_node
from jupyter_gpumem.advisor.fixes.draft import Draft
from jupyter_gpumem.advisor.flow.program import Program, locate
from jupyter_gpumem.advisor.flow.values import Place
from jupyter_gpumem.advisor.phrases import function_of, named
from jupyter_gpumem.advisor.proof.conditions import change, doubt, offer
from jupyter_gpumem.advisor.proof.obstacles import line_of
from jupyter_gpumem.advisor.rule import LEAK, Claim, Rule
from jupyter_gpumem.advisor.source.rewrite import CannotRewrite
from jupyter_gpumem.advisor.source.syntax import argument, is_call_of, names_in
from jupyter_gpumem.model.evidence import main_device
from jupyter_gpumem.model.holdings import Holding, Part, common_path
from jupyter_gpumem.model.report import RAM, Finding, Fix
from jupyter_gpumem.model.sizes import MIB, format_size, on_device

CODE = "oversized-buffer"

_FEWEST_ITEMS = 8
_SHARED_BLOCK_SHARE = 1 / 4  # of a deque; so large a block is no item, but one object that the items share or view


@dataclass(frozen=True, kw_only=True)
class BoundedBuffer:
    """A deque, or a ring: arrays of one length that are written in a circle, one for each field."""

    members: dict[int, Holding]  # by their index in the snapshot
    device: str
    capacity: int
    bytes: int
    full_bytes: int

    @property
    def lead(self) -> Holding:
        return max(self.members.values(), key=lambda member: member.untouched_bytes)

    @property
    def is_ring(self) -> bool:
        return self.lead.length is None


class CapacitySite(NamedTuple):
    """Where the source gives the capacity."""

    place: Place
    node: ast.expr


def check(evidence: Evidence) -> Iterator[Claim]:
    for buffer in (*_deques(evidence), *_rings(evidence)):
        usage = evidence.memory.get(buffer.device)
        if usage and usage.limit and usage.after is not None:
            room = usage.limit - usage.after - (usage.children or 0) + buffer.bytes
            if buffer.full_bytes > room > 0 and buffer.full_bytes - buffer.bytes >= evidence.warn_above:
                yield Claim(_finding(buffer, room, usage.limit, evidence), frozenset(buffer.members))


def _deques(evidence: Evidence) -> Iterator[BoundedBuffer]:
    snapshot = evidence.snapshot
    for index, holding in enumerate(snapshot.holdings):
        length, capacity = holding.length or 0, holding.capacity or 0
        if not _FEWEST_ITEMS <= length < capacity or not _is_users(holding) or holding.graph:
            continue
        device = main_device(holding.owned)
        size = _bytes_of_items([part for part in snapshot.parts if index in part.holders and part.device == device])
        if size >= MIB:
            full_bytes = size * capacity // length
            yield BoundedBuffer(
                members={index: holding}, device=device, capacity=capacity, bytes=size, full_bytes=full_bytes
            )


def _bytes_of_items(parts: list[Part]) -> int:
    """A large object that the items share is there only once, so it does not count."""
    size = sum(part.bytes for part in parts)
    blocks = (block for part in parts for block in part.blocks.values())
    return size - sum(block for block in blocks if block > _SHARED_BLOCK_SHARE * size)


def _rings(evidence: Evidence) -> Iterator[BoundedBuffer]:
    by_capacity: defaultdict[int, dict[int, Holding]] = defaultdict(dict)
    seen: set[int] = set()
    for index, holding in enumerate(evidence.snapshot.holdings):
        if holding.capacity and holding.identity not in seen and _is_mostly_unwritten(holding) and _is_users(holding):
            by_capacity[holding.capacity][index] = holding
            seen.add(holding.identity)
    for capacity, members in by_capacity.items():
        size = sum(member.owned_bytes for member in members.values())
        if size >= MIB:  # filling has begun
            full_bytes = size + sum(member.untouched_bytes for member in members.values())
            yield BoundedBuffer(members=members, device=RAM, capacity=capacity, bytes=size, full_bytes=full_bytes)


def _is_mostly_unwritten(holding: Holding) -> bool:
    is_whole_array = holding.length is None and not holding.view_kinds
    return is_whole_array and holding.untouched_bytes > holding.owned_bytes


def _is_users(holding: Holding) -> bool:
    return holding.root.kind in ("global", "local", "module") and not holding.is_error


def _finding(buffer: BoundedBuffer, room: int, limit: int, evidence: Evidence) -> Finding:
    lead, item_bytes = buffer.lead, buffer.full_bytes / buffer.capacity
    path = common_path([lead, *buffer.members.values()])
    others = [member.root.name for member in buffer.members.values() if member.root != lead.root]
    subject = named(lead, path)
    if others:
        subject += f" with `{others[0]}`"
    unit = "row" if buffer.is_ring else "item"
    why = (
        f"Each {unit} takes about {format_size(round(item_bytes))},"
        f" so memory ends at about {unit} {_rounded(room / item_bytes, digits=2):,} of {buffer.capacity:,}."
    )
    if buffer.is_ring:
        why += " Pages that have not been written take no RAM yet."
    site = _capacity_site(buffer, evidence)
    capacity_that_fits = _rounded(room / 2 / item_bytes, digits=1)
    narrower = "Store each item in a narrower type, such as frames as uint8, and convert them when you draw a batch"
    return Finding(
        CODE,
        "warning",
        f"{subject} will take {format_size(buffer.full_bytes)} {on_device(buffer.device)} when it is full,"
        f" and the limit is {format_size(limit)}",
        why=why,
        bytes=buffer.bytes,
        device=buffer.device,
        holder=path,
        location=locate(site.place, site.node) if site else None,
        fixes=(
            _lower(site, capacity_that_fits, evidence, is_ring=buffer.is_ring),
            offer(narrower, doubt("they stay the same if that type holds every value")),
        ),
        function=function_of(lead),
        other_holders=tuple(others[:1]),
    )


def _rounded(number: float, digits: int) -> int:
    """Rounds down, to that many significant digits."""
    unit: int = 10 ** max(0, len(str(int(number))) - digits)
    return max(1, int(number) // unit * unit)


def _capacity_site(buffer: BoundedBuffer, evidence: Evidence) -> CapacitySite | None:
    """Where the capacity is written as a number, or else the argument that passes it."""
    for start in evidence.program.candidates(buffer.lead, evidence.snapshot.stack):
        for made in start.objects:
            if isinstance(made.node, ast.Call) and made.place and (given := _capacity_argument(made.node)):
                return _trace_back(CapacitySite(made.place, given), buffer.capacity, evidence.program)
    return None


def _capacity_argument(call: ast.Call) -> ast.expr | None:
    """The `n` of `deque(maxlen=n)` or of `np.zeros((n, 84, 84))`."""
    given = argument(call, 1, "maxlen") if is_call_of(call, "deque") else argument(call, 0, "shape")
    if isinstance(given, (ast.Tuple, ast.List)) and given.elts:
        return given.elts[0]
    return given


def _trace_back(given: CapacitySite, capacity: int, program: Program) -> CapacitySite | None:
    """From the argument to where its number is written. None if that number is not the buffer's capacity."""
    values = program.record.values.get(given.node)
    sources = [values[-1], *values[-1].objects] if values else []
    for source in sources:
        if source in program.record.numbers:
            literal, place = program.record.numbers[source]
            return CapacitySite(place, literal) if literal.value == capacity else None
    for source in sources:
        if source.place and isinstance(source.node, ast.expr) and _is_arithmetic(source.node):
            return CapacitySite(source.place, source.node)
    return given


def _is_arithmetic(node: ast.expr) -> bool:
    """Whether it is made of numbers alone, as `10**6` or `int(1e6)` is."""
    return names_in(node) <= {"int"}


def _require_only_a_capacity(number: ast.expr, evidence: Evidence, *, is_ring: bool) -> None:
    """The number may also set how many steps run. And an array that is not written in a circle would be too short."""
    uses, wraps = uses_in(evidence), False
    for use in uses.of_expression(number):
        if use.is_inside:
            continue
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


def _is_a_size(use: ValueUse, uses: Uses) -> bool:
    around = use.parent
    while isinstance(around, (ast.keyword, ast.Tuple, ast.List)) and (above := uses.parent(around)):
        around = above
    return is_call_of(around, "deque", "empty", "full", "ones", "zeros")


def _lower(site: CapacitySite | None, capacity: int, evidence: Evidence, *, is_ring: bool) -> Fix:
    title, condition = f"Lower the capacity to {capacity:,}", change("the buffer forgets sooner")
    try:
        if site is None or not _is_arithmetic(site.node):
            raise CannotRewrite("the source does not show where the capacity is set")
        _require_only_a_capacity(site.node, evidence, is_ring=is_ring)
        draft = Draft(evidence)
        replace_node(draft.at(site.place), site.node, f"{capacity:_}")
        return draft.fix(title, condition, in_place=[])
    except CannotRewrite as refusal:
        return offer(title, condition, refusal=refusal)


RULE = Rule(CODE, check, LEAK, order=65)
