"""The models that take gradients, and that no optimizer updates."""

from __future__ import annotations

from collections import Counter

from jupyter_gpumem.model.holdings import IdleModel
from jupyter_gpumem.probes.scan.graphs import Graphs
from jupyter_gpumem.probes.scan.ledger import Ledger, Role, Tally


def idle_models(ledger: Ledger, graphs: Graphs | None, order: list[int]) -> tuple[IdleModel, ...]:
    """`order` has each node before those that it was computed from."""
    idle = _unoptimized_models(ledger)
    if not idle or not ledger.optimizers:
        return ()
    owners = {address: identity for identity, tally in idle.items() for address in tally.blocks}
    saved = _saved_for_one_model(ledger, graphs, order, owners) if graphs else Counter()
    training = {id(state.model) for state in ledger.met_models if state.training}
    models = []
    for identity, tally in idle.items():
        gradients = sum(ledger.blocks[block][0] for block in tally.blocks if ledger.roles.get(block) is Role.GRADIENTS)
        if gradients or saved[identity]:
            _, device = max(ledger.blocks[block] for block in tally.blocks)
            model = IdleModel(
                identity,
                is_training=identity in training,
                gradient_bytes=gradients,
                graph_bytes=saved[identity],
                device=device,
            )
            models.append(model)
    return tuple(models)


def _unoptimized_models(ledger: Ledger) -> dict[int, Tally]:
    """The user's models of which no optimizer has a weight, by their identity."""
    models = [tally for tally in ledger.tallies if tally.is_model and tally.blocks and not tally.root.is_pin]
    return {model.identity: model for model in models if ledger.optimized.isdisjoint(model.blocks)}


def _saved_for_one_model(ledger: Ledger, graphs: Graphs, order: list[int], owners: dict[int, int]) -> Counter[int]:
    """By model, the activations that no node would save if that model's weights took no gradients."""
    source = {node: owners.get(leaf.address or 0, 0) for node, leaf in graphs.leaves.items()}  # 0 for any other
    if not any(source.values()):
        return Counter()
    for node in reversed(order):
        if node not in source:
            sources = {source.get(earlier, 0) for earlier in graphs.inputs[node]}
            source[node] = sources.pop() if len(sources) == 1 else 0
    saver: dict[int, int] = {}  # by address, the model that a block is saved for; 0 if there are several
    for node, addresses in graphs.saved.items():
        model = source.get(node, 0)
        for address in addresses:
            saver[address] = model if saver.get(address, model) == model else 0
    named = {address for tally in ledger.tallies if not tally.tips for address in tally.blocks}
    saved = Counter[int]()
    for address, model in saver.items():
        if address not in named and ledger.roles.get(address) is Role.ACTIVATIONS:
            saved[model] += ledger.blocks[address][0]
    return saved
