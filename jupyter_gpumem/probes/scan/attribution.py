"""Adds up a finished walk: who keeps which bytes, and what they are for.

A set of holders is a bit mask here, so one sweep down the graph tells all who reach each node.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Container, Iterator
from dataclasses import replace
from typing import Any

from jupyter_gpumem.model.evidence import Snapshot, total
from jupyter_gpumem.model.holdings import GraphFacts, Holding, Part
from jupyter_gpumem.model.report import RAM, Activation, Breakdown
from jupyter_gpumem.probes import clock
from jupyter_gpumem.probes.scan.graphs import Graphs
from jupyter_gpumem.probes.scan.ledger import Ledger, Role, Tally
from jupyter_gpumem.probes.scan.models.idle import idle_models
from jupyter_gpumem.probes.scan.passes import count_passes

_SMALLEST_HOLDING_BYTES = 2**14
_ALWAYS_STUDIED = 3  # the largest graphs have their passes counted even when the time is up
_MOST_STUDIED = 32
_MOST_OPERATIONS = 8


class Attribution:
    def __init__(self, ledger: Ledger, graphs: Graphs | None, deadline: float) -> None:
        self._ledger, self._graphs, self._deadline = ledger, graphs, deadline
        self._sizes = {tally: sum(ledger.blocks[block][0] for block in tally.blocks) for tally in ledger.tallies}
        self._tallies = self._tallies_worth_a_holding()
        self._order = graphs.order() if graphs else []
        self._node_masks = self._spread_over_nodes(graphs) if graphs else []
        self._node_bytes = graphs.bytes_by(self._node_masks) if graphs else Counter()
        self._owned: list[Counter[str]] = [Counter() for _ in self._tallies]
        self._owned_graph = [0] * len(self._tallies)
        self._unviewed = [0] * len(self._tallies)
        self._pinned = [0] * len(self._tallies)
        self._data = self._data_among_activations() if graphs and graphs.saver else set()

    def snapshot(self, *, truncated: bool, saved_is_known: bool) -> Snapshot:
        direct, behind_graphs = self._parts()
        parts = (*direct, *behind_graphs)
        reach: Counter[int] = Counter()
        for part in parts:
            if part.is_graph:
                reach.update(dict.fromkeys(part.holders, part.bytes))
        self._share_out_blocks()
        self._share_out_graphs(behind_graphs, reach)
        facts = self._graph_facts(self._graphs, reach) if self._graphs else {}
        nodes = len(self._order)
        saved = sum(self._ledger.blocks[address][0] for address in self._graphs.saver) if self._graphs else 0
        known = saved_is_known or not nodes
        progress = self._progress(self._graphs) if self._graphs else {}
        if self._ledger.layers_done is not None:
            progress["layers_done"] = self._ledger.layers_done
        return Snapshot(
            holdings=tuple(self._holding(at, tally, facts.get(at)) for at, tally in enumerate(self._tallies)),
            parts=parts,
            reached=total(parts),
            unread=self._unread(self._graphs) if self._graphs else (),
            nodes=nodes,
            saved_bytes=saved if known else None,
            breakdown=self._breakdown(saved_is_known=known),
            activations=self._activations(self._graphs) if self._graphs and known else {},
            model_names=frozenset(self._ledger.model_names),
            optimizers=frozenset(self._ledger.optimizers),
            optimized_bytes=sum(self._ledger.blocks[address][0] for address in self._ledger.optimized),
            hooks=self._ledger.hooks,
            layers=self._ledger.layers,
            idle_models=idle_models(self._ledger, self._graphs, self._order),
            truncated=truncated,
            unreadable=tuple(sorted(self._ledger.unreadable)),
            **progress,
        )

    def _tallies_worth_a_holding(self) -> list[Tally]:
        return [
            tally
            for tally, size in self._sizes.items()
            if tally.tips
            or tally.is_model
            or tally.has_tape
            or tally.has_native_memory
            or size + tally.loose_bytes >= _SMALLEST_HOLDING_BYTES
            or (tally.capacity and self._untouched_bytes(tally))
        ]

    def _data_among_activations(self) -> set[int]:
        """A graph saves its input, which may be a slice of the whole data set. That is data, not an activation."""
        roles = self._ledger.roles
        without_graph = (tally for tally in self._tallies if not tally.tips and _precedence(tally) == 0)
        return {
            address for tally in without_graph for address in tally.blocks if roles.get(address) is Role.ACTIVATIONS
        }

    def _untouched_bytes(self, tally: Tally) -> int:
        untouched = self._ledger.untouched
        return sum(untouched[address] for address in untouched.keys() & tally.blocks.keys())

    def _progress(self, graphs: Graphs) -> dict[str, Any]:
        """How far the step in the live graphs has come, and what it began with."""
        first = min(graphs.saver.values(), key=lambda entry: graphs.age(entry[0]), default=None)
        sizes = (self._ledger.blocks[address][0] for address in graphs.saver if address not in self._data)
        return {
            "first_input": first[1] if first else None,
            "layers_done": sum(graphs.is_layer(at) for at in range(len(graphs.nodes)) if at not in graphs.spent),
            "largest_saved_bytes": max(sizes, default=0),
        }

    def _spread_over_nodes(self, graphs: Graphs) -> list[int]:
        masks = [0] * len(graphs.nodes)
        for at, tally in enumerate(self._tallies):
            for tip in tally.tips:
                if (node := graphs.index(tip)) is not None:
                    masks[node] |= 1 << at
        for node in self._order:
            for earlier in graphs.inputs[node]:
                masks[earlier] |= masks[node]
        return masks

    def _parts(self) -> tuple[list[Part], list[Part]]:
        """What some path reaches directly, and what lies only behind graphs."""
        direct = self._direct_holders()
        through_graph = self._holders_through(self._graphs, direct) if self._graphs else {}
        sums: Counter[tuple[tuple[int, ...], int, str, bool]] = Counter()
        blocks: defaultdict[object, dict[int, int]] = defaultdict(dict)
        for address in direct.keys() | through_graph.keys():
            size, device = self._ledger.blocks[address]
            is_graph = address not in direct and self._ledger.roles.get(address) is Role.ACTIVATIONS
            key = (direct.get(address, ()), through_graph.get(address, 0), device, is_graph)
            sums[key] += size
            if size >= _SMALLEST_HOLDING_BYTES and not is_graph:
                blocks[key][address] = size
        for mask, size in self._node_bytes.items():
            sums[(), mask, RAM, True] += size
        for at, tally in enumerate(self._tallies):
            sums[(at,), 0, RAM, False] += tally.loose_bytes
        reached_directly: list[Part] = []
        behind_graphs: list[Part] = []
        for (holders, mask, device, is_graph), size in sums.items():
            if size and (holders or mask):
                larger = blocks[holders, mask, device, is_graph]
                part = Part(frozenset((*holders, *_bits(mask))), device, size, is_graph, larger)
                (reached_directly if holders else behind_graphs).append(part)
        return reached_directly, behind_graphs

    def _direct_holders(self) -> dict[int, tuple[int, ...]]:
        """The indices of the tallies that have each block, by its address."""
        # Lists of indices and not masks: with many thousands of variables, each mask would be that many bits long.
        direct: dict[int, tuple[int, ...]] = {}
        for at, tally in enumerate(self._tallies):
            own = (at,)
            for address in tally.blocks:
                direct[address] = direct[address] + own if address in direct else own
        return direct

    def _holders_through(self, graphs: Graphs, direct: Container[int]) -> dict[int, int]:
        """The mask of the tallies whose graphs keep each block, by its address."""
        masks: defaultdict[int, int] = defaultdict(int)
        for node, addresses in graphs.saved.items():
            for address in addresses:
                masks[address] |= self._node_masks[node]
        for node, addresses in graphs.weights.items():
            for address in addresses:
                if address not in direct:  # the graph alone keeps the weights of a deleted model
                    masks[address] |= self._node_masks[node]
        return masks

    def _unread(self, graphs: Graphs) -> tuple[Part, ...]:
        sums: Counter[tuple[int, str]] = Counter()
        for node, outputs in graphs.unread.items():
            for size, device in outputs:
                sums[self._node_masks[node], device] += size
        return tuple(
            Part(frozenset(_bits(mask)), device, size, is_graph=True) for (mask, device), size in sums.items() if mask
        )

    def _share_out_blocks(self) -> None:
        """A model owns its weights, and a collection its items. A small view owns nothing that is held whole."""
        ranked = sorted(range(len(self._tallies)), key=self._rank_for_blocks)
        taken: set[int] = set()
        # Several views may cover a storage together, as a training and a test split do.
        in_view: Counter[int] = Counter()
        for tally in self._tallies:
            if tally.view_kinds and _precedence(tally) == 0:
                in_view.update(tally.blocks)
        for pins, whole_only in ((False, True), (False, False), (True, False)):
            for at in (at for at in ranked if self._tallies[at].root.is_pin == pins):
                for address, viewed in self._tallies[at].blocks.items():
                    size, device = self._ledger.blocks[address]
                    if address not in taken and not (whole_only and 2 * viewed < size):
                        taken.add(address)
                        self._owned[at][device] += size
                        if viewed < size:
                            unviewed = max(0, size - max(viewed, in_view[address]))
                            self._unviewed[at] += unviewed
                            if 2 * unviewed > size:
                                self._pinned[at] += 1
        for at, tally in enumerate(self._tallies):
            self._owned[at][RAM] += tally.loose_bytes

    def _rank_for_blocks(self, at: int) -> tuple[int, ...]:
        """Of the tallies that have a block, the one with the lowest rank owns it."""
        tally = self._tallies[at]
        if tally.is_model:
            standing = 0
        elif tally.is_optimizer:
            standing = 1
        elif (tally.length or 0) > 2 or tally.pile is not None:  # a collection
            standing = 2
        elif tally.arrays == 1 and not tally.steps:  # a variable that is one array
            standing = 3
        else:
            standing = 4
        depth = len(tally.steps) if tally.is_model else 0
        return (_precedence(tally), standing, tally.pile is None, depth, -self._sizes[tally], len(tally.steps))

    def _share_out_graphs(self, parts: list[Part], reach: Counter[int]) -> None:
        def rank(at: int) -> tuple[int, ...]:
            tally = self._tallies[at]
            return (_precedence(tally), tally.pile is None, -reach[at], len(tally.steps), at)

        for part in parts:
            owner = min(part.holders, key=rank)
            self._owned[owner][part.device] += part.bytes
            if part.is_graph:
                self._owned_graph[owner] += part.bytes

    def _graph_facts(self, graphs: Graphs, reach: Counter[int]) -> dict[int, GraphFacts]:
        facts, nodes_by_mask = {}, Counter(self._node_masks)
        spent = 0
        for node in graphs.spent:
            spent |= self._node_masks[node]
        for place, (at, _) in enumerate(reach.most_common()):
            tally, bit = self._tallies[at], 1 << at
            nodes = sum(count for mask, count in nodes_by_mask.items() if mask & bit)
            facts[at] = GraphFacts(
                nodes, len(tally.tips), spent=bool(spent & bit), scalar=tally.scalar, item=tally.item
            )
            if place < _ALWAYS_STUDIED or (place < _MOST_STUDIED and clock.thread_time() < self._deadline):
                facts[at] = self._study(graphs, bit, facts[at])
        return facts

    def _study(self, graphs: Graphs, bit: int, facts: GraphFacts) -> GraphFacts:
        ledger, masks = self._ledger, self._node_masks
        leaves = [leaf for node, leaf in graphs.leaves.items() if masks[node] & bit]
        models = [model for leaf in leaves for model in ledger.models.get(leaf.address or 0, ())]
        passes = count_passes(graphs, ledger, [node for node in self._order if masks[node] & bit])
        return replace(
            facts,
            passes=passes.number,
            chained=passes.chained,
            shared_start=passes.shared_start,
            repeated_share=passes.repeated_share,
            input_share=passes.input_share,
            is_sum=passes.is_sum,
            training=any(model.training for model in models) if models else None,
            optimized=any(leaf.address in ledger.optimized for leaf in leaves),
            stateful=any(model.stateful for model in models),
            hooked=any(model.hooked for model in models),
            input_gradients=any(not leaf.is_weight for leaf in leaves),
            models=frozenset(model.root.name for model in models if model.root.kind == "global"),
        )

    def _holding(self, at: int, tally: Tally, facts: GraphFacts | None) -> Holding:
        roles, blocks = self._ledger.roles, self._ledger.blocks
        return Holding(
            root=tally.root,
            steps=tally.steps,
            kind=tally.kind,
            identity=tally.identity,
            length=tally.length,
            owned={device: size for device, size in self._owned[at].items() if size},
            owned_graph_bytes=self._owned_graph[at],
            arrays=tally.arrays,
            unviewed_bytes=self._unviewed[at],
            weight_bytes=sum(blocks[block][0] for block in tally.blocks if roles.get(block) is Role.PARAMETERS),
            is_model=tally.is_model,
            graph=facts,
            pinned_storages=self._pinned[at],
            view_kinds=tally.view_kinds,
            has_tape=tally.has_tape,
            stateful=tally.stateful,
            has_written_view=tally.has_written_view,
            has_lone_optimizer=tally.has_optimizer and not tally.has_model,
            weight_writes=tally.weight_writes,
            gradient_mark=tally.gradient_mark,
            capacity=tally.capacity,
            untouched_bytes=self._untouched_bytes(tally),
            is_error=tally.is_error,
            has_model=tally.has_model,
            is_fitted=tally.is_fitted,
            has_native_memory=tally.has_native_memory,
            pile=tally.pile,
        )

    def _breakdown(self, *, saved_is_known: bool) -> dict[str, Breakdown]:
        sums: defaultdict[str, list[int]] = defaultdict(lambda: [0] * len(Role))
        for address, (size, device) in self._ledger.blocks.items():
            role = Role.OTHER if address in self._data else self._ledger.roles.get(address, Role.OTHER)
            sums[device][role] += size
        sums[RAM][Role.OTHER] += sum(tally.loose_bytes for tally in self._ledger.tallies)
        sums[RAM][Role.ACTIVATIONS] += self._node_bytes.total()
        unread = self._ledger.has_unread_gradients
        return {
            device: Breakdown(
                parameters=parameters,
                gradients=None if unread else gradients,
                optimizer=optimizer,
                activations=activations if saved_is_known else None,
                other=other,
            )
            for device, (parameters, gradients, optimizer, activations, other) in sums.items()
        }

    def _activations(self, graphs: Graphs) -> dict[str, tuple[Activation, ...]]:
        groups: defaultdict[tuple[str, type], list[tuple[int, tuple[int, ...], int]]] = defaultdict(list)
        for address, (node, shape) in graphs.saver.items():
            size, device = self._ledger.blocks[address]
            if address not in self._data:
                groups[device, type(graphs.nodes[node])].append((size, shape, node))
        by_device: defaultdict[str, list[Activation]] = defaultdict(list)
        for (device, _), group in groups.items():
            _, shape, node = max(group)
            by_device[device].append(Activation(graphs.operation(node), sum(size for size, _, _ in group), shape))
        return {
            device: tuple(sorted(operations, key=lambda activation: -activation.bytes)[:_MOST_OPERATIONS])
            for device, operations in by_device.items()
        }


def _precedence(tally: Tally) -> int:
    """The user's names come before values in flight, and those before what IPython pins."""
    return 2 if tally.root.is_pin else int(tally.root.kind == "temporary")


def _bits(mask: int) -> Iterator[int]:
    while mask:
        lowest = mask & -mask
        yield lowest.bit_length() - 1
        mask ^= lowest
