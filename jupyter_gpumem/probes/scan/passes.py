"""How many forward passes a graph holds, and whether they depend on each other."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable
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


class _Links(NamedTuple):
    dependent_passes: int  # those that feed a result of an earlier pass into their layers
    shared_start: bool
    is_sum: bool


def count_passes(graphs: Graphs, ledger: Ledger, order: list[int]) -> Passes:
    """`order` holds one holder's nodes, each before those that it was computed from.

    Each pass uses a weight once, so the uses of one weight cut the nodes, by their age, into passes.
    """
    uses, constants = _uses_of_weights(graphs, order)
    count = _number_of_passes(uses)
    if count == 1:
        return Passes()
    pass_of = _cut_into_passes(graphs, order, uses, constants, count)
    weight_users = {user for users in uses.values() for user in users}
    links = _links_between_passes(graphs, order, pass_of, weight_users, count)

    before_bytes = _size(graphs, ledger, [node for node, number in pass_of.items() if number == 0])
    repeated_bytes = _size(graphs, ledger, [node for node, number in pass_of.items() if number > 0])
    input_bytes = _size(graphs, ledger, _first_layers(graphs, pass_of, weight_users, constants))
    total_bytes = max(1, before_bytes + repeated_bytes)
    return Passes(
        count,
        chained=links.dependent_passes > 0 and 2 * links.dependent_passes >= count - 2,
        shared_start=links.shared_start,
        repeated_share=repeated_bytes / total_bytes,
        input_share=input_bytes / total_bytes,
        is_sum=links.is_sum,
    )


def _number_of_passes(uses: dict[int, list[int]]) -> int:
    counts = {len(users) for users in uses.values()}
    # A tied weight is used twice in one pass, so two uses mean nothing where other weights are used once.
    return min((count for count in counts if count > 2 or 1 not in counts), default=1)


def _cut_into_passes(
    graphs: Graphs, order: list[int], uses: dict[int, list[int]], constants: set[int], count: int
) -> dict[int, int]:
    """The number of each node's pass. The nodes that came before the first pass have 0."""
    ages = {node: graphs.age(node) for node in order if node not in constants}
    starts = min(sorted(ages.get(user, 0) for user in users) for users in uses.values() if len(users) == count)
    return {node: bisect_right(starts, age) for node, age in ages.items()}


def _links_between_passes(
    graphs: Graphs, order: list[int], pass_of: dict[int, int], weight_users: set[int], count: int
) -> _Links:
    earliest: dict[int, int] = {}  # the first pass that each node depends on
    dependent: set[int] = set()
    shared_start, is_sum = False, True
    for node in reversed(order):
        if node not in pass_of:
            continue
        own = first = pass_of[node]
        for earlier in graphs.inputs[node]:
            if pass_of.get(earlier):
                first = min(first, earliest[earlier])
            elif earlier in pass_of and own > 1:
                shared_start = True
        earliest[node] = first
        # The cut may fall inside a pass, so a link to the pass just before proves nothing.
        if first > own - 2:
            continue
        if node in weight_users or not weight_users.isdisjoint(graphs.inputs[node]):
            dependent.add(own)
        if own < count and not graphs.is_addition(node):
            is_sum = False
    return _Links(len(dependent), shared_start, is_sum)


def _first_layers(graphs: Graphs, nodes: Iterable[int], weight_users: set[int], constants: set[int]) -> list[int]:
    """The layers that are computed from no node but weights. What they save is the input of a pass."""
    # A node that saves nothing and comes from weights alone, as a transpose does, still stands for those weights.
    weights = constants | {
        node for node in weight_users if node not in graphs.saved and constants.issuperset(graphs.inputs[node])
    }
    return [
        node
        for node in nodes
        if node in graphs.saved and graphs.is_layer(node) and weights.issuperset(graphs.inputs[node])
    ]


def _size(graphs: Graphs, ledger: Ledger, nodes: list[int]) -> int:
    """The bytes of the nodes and of what they save."""
    addresses = {address for node in nodes for address in graphs.saved.get(node, ())}
    return len(nodes) * NODE_BYTES + sum(ledger.blocks[address][0] for address in addresses)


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
