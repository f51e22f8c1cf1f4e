"""How many forward passes a graph holds, and whether they depend on each other."""

from __future__ import annotations

from bisect import bisect_right
from typing import NamedTuple

from jupyter_gpumem.probes.scan.graphs import NODE_BYTES, Graphs
from jupyter_gpumem.probes.scan.ledger import Ledger


class Passes(NamedTuple):
    number: int = 1
    chained: bool = False
    shared_start: bool = False
    repeated_share: float = 0.0
    input_share: float = 0.0
    is_sum: bool = True


def count_passes(graphs: Graphs, ledger: Ledger, order: list[int]) -> Passes:
    """`order` holds one holder's nodes, each before those that it was computed from.

    Each pass uses a weight once, so the uses of one weight cut the nodes, by their age, into passes.
    """
    uses, constants = _uses_of_weights(graphs, order)
    counts = {len(users) for users in uses.values()}
    # A tied weight is used twice in one pass, so beside weights used once, two uses mean nothing.
    count = min((n for n in counts if n > 2 or 1 not in counts), default=1)
    if count == 1:
        return Passes()
    age = {at: graphs.age(at) for at in order if at not in constants}
    starts = min(sorted(age.get(user, 0) for user in users) for users in uses.values() if len(users) == count)
    pass_of = {at: bisect_right(starts, number) for at, number in age.items()}  # 0 is what came before the first

    weight_users = {user for users in uses.values() for user in users}
    earliest: dict[int, int] = {}  # the first pass that each node depends on
    dependent: set[int] = set()
    shared_start, is_sum = False, True
    for at in reversed(order):
        if at not in pass_of:
            continue
        own = first = pass_of[at]
        for earlier in graphs.inputs[at]:
            if pass_of.get(earlier):
                first = min(first, earliest[earlier])
            elif earlier in pass_of and own > 1:
                shared_start = True
        earliest[at] = first
        # The cut may fall inside a pass, so a link to the pass just before proves nothing.
        if first <= own - 2 and (at in weight_users or not weight_users.isdisjoint(graphs.inputs[at])):
            dependent.add(own)
        if first <= own - 2 and own < count and not graphs.is_addition(at):
            is_sum = False

    def size(nodes: list[int]) -> int:
        addresses = {address for at in nodes for address in graphs.saved.get(at, ())}
        return len(nodes) * NODE_BYTES + sum(ledger.blocks[address][0] for address in addresses)

    before, repeated = (size([at for at, n in pass_of.items() if bool(n) is inside]) for inside in (False, True))
    chained = bool(dependent) and 2 * len(dependent) >= count - 2
    # A node that saves nothing and comes from weights alone, as a transpose does, still stands for those weights.
    of_weights = constants | {
        at for at in weight_users if at not in graphs.saved and constants.issuperset(graphs.inputs[at])
    }
    inputs = size(
        [
            at
            for at in pass_of
            if at in graphs.saved and graphs.is_layer(at) and of_weights.issuperset(graphs.inputs[at])
        ]
    )
    whole = max(1, before + repeated)
    return Passes(count, chained, shared_start, repeated / whole, inputs / whole, is_sum)


def _uses_of_weights(graphs: Graphs, order: list[int]) -> tuple[dict[int, list[int]], set[int]]:
    """The nodes that use each leaf, and the nodes that belong to no pass."""
    leaves = {at for at in order if at in graphs.leaves}
    uses = _users(graphs, order, {at for at in leaves if graphs.leaves[at].is_weight} or leaves)
    # A copy of a weight stands for it: autocast reuses one, and meta-learning updates one from step to step.
    constants = set(leaves)
    copies = {users[0]: at for at, users in uses.items() if len(users) == 1 and graphs.is_copy(users[0])}
    every = _users(graphs, order, set(order)) if copies else {}
    for copy, weight in copies.items():
        constants.add(copy)
        while len(users := every.get(copy, [])) == 1 and graphs.inputs[users[0]] == [copy] and graphs.is_step(users[0]):
            constants.add(copy := users[0])
        uses[weight] = users or uses[weight]
    return uses, constants


def _users(graphs: Graphs, order: list[int], wanted: set[int]) -> dict[int, list[int]]:
    users: dict[int, list[int]] = {}
    for at in order:
        for earlier in graphs.inputs[at]:
            if earlier in wanted:
                users.setdefault(earlier, []).append(at)
    return users
