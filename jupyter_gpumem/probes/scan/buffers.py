"""Makes the buffers that a walk found in RAM count for their distinct resident bytes.

Two tensors made from slices of one array are two storages over the same bytes. `np.zeros` takes no page until it is
written, and a mapped file none until it is read.
"""

from __future__ import annotations

from collections.abc import Iterator

from jupyter_gpumem.probes.scan.ledger import Ledger, Role
from jupyter_gpumem.probes.scan.pages import Pages
from jupyter_gpumem.probes.scan_thread import stop_if_cancelled

_SMALLEST_CHECKED_BYTES = 2**16  # a smaller buffer shares its pages with others
_ALWAYS_WRITTEN = (Role.GRADIENTS, Role.OPTIMIZER, Role.ACTIVATIONS)


def settle(ledger: Ledger) -> None:
    merged: dict[int, int] = {}  # the address of the block that each has become part of
    partial: set[int] = set()  # the blocks that are not wholly resident
    with Pages() as pages:
        for members, end in _overlapping(ledger):
            start = members[0]
            size, device = end - start, ledger.blocks[start][1]
            is_mapped = not ledger.mapped.isdisjoint(members)
            resident = size
            role = ledger.roles.get(start, Role.OTHER)
            if is_mapped or (size >= _SMALLEST_CHECKED_BYTES and role not in _ALWAYS_WRITTEN):
                stop_if_cancelled()
                known = pages.resident_bytes(start, size, is_filled=role is Role.PARAMETERS and not is_mapped)
                if known is not None:
                    resident = known
                elif is_mapped:
                    resident = 0
            for address in members[1:]:
                merged[address] = start
                _absorb(ledger, start, address)
            ledger.blocks[start] = (resident, device)
            ledger.starts.append(start)
            ledger.ends.append(end)
            if resident < size:
                partial.add(start)
                ledger.untouched[start] = size - resident if not is_mapped and role is Role.OTHER else 0
    if merged or partial:
        _update_tallies(ledger, merged, partial)


def _update_tallies(ledger: Ledger, merged: dict[int, int], partial: set[int]) -> None:
    """Move each tally's views to the merged blocks, and cut them down to what is resident."""
    for tally in ledger.tallies:
        for address in merged.keys() & tally.blocks.keys():
            viewed, start = tally.blocks.pop(address), merged[address]
            tally.blocks[start] = tally.blocks.get(start, 0) + viewed
        for address in tally.blocks.keys() & partial:
            tally.blocks[address] = min(tally.blocks[address], ledger.blocks[address][0])


def _overlapping(ledger: Ledger) -> Iterator[tuple[list[int], int]]:
    """The addresses of each run of buffers that overlap, and where the run ends."""
    members: list[int] = []
    end = 0
    for address in sorted(ledger.buffers):
        if members and address >= end:
            yield members, end
            members = []
        members.append(address)
        end = max(end, address + ledger.blocks[address][0])
    if members:
        yield members, end


def _absorb(ledger: Ledger, start: int, address: int) -> None:
    del ledger.blocks[address]
    if address in ledger.roles:
        ledger.roles[start] = min(ledger.roles.pop(address), ledger.roles.get(start, Role.OTHER))
    if address in ledger.models:
        ledger.models.setdefault(start, []).extend(ledger.models.pop(address))
    if address in ledger.optimized:
        ledger.optimized.remove(address)
        ledger.optimized.add(start)
