"""The models of which only IPython has a copy."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from jupyter_gpumem.model.holdings import SoleModel
from jupyter_gpumem.model.paths import path_text
from jupyter_gpumem.probes.scan.ledger import Estimator, Ledger, ModelState, Role, Tally

_MOST_WRITES_TO_LOAD = 4  # of each weight: a layer's own start values, its library's, and then a checkpoint's


def sole_models(ledger: Ledger, *, truncated: bool) -> list[tuple[SoleModel, object]]:
    """A record of each, with the model itself.

    A model does not count if all its weights are part of another model, or of one that the user's variables have.
    """
    if not ledger.pinned_estimators and not any(model.root.is_pin for model in ledger.met_models):
        return []
    search = _Search(ledger)
    estimators = [estimator for estimator in ledger.pinned_estimators if _is_wanted(estimator.tallies[0], ledger)]
    # An estimator may have a network inside, and a `state_dict` shares the weights of its network.
    return [
        *search.estimators([estimator for estimator in estimators if not estimator.is_dict]),
        *search.networks(truncated=truncated),
        *search.estimators([estimator for estimator in estimators if estimator.is_dict]),
    ]


def _is_wanted(tally: Tally, ledger: Ledger) -> bool:
    """False for what is left of a model whose making has failed."""
    if tally.root.making == "part":
        return False
    if tally.root.making == "untrained":  # by the source, which the run may contradict
        was_updated = tally.weight_writes > _MOST_WRITES_TO_LOAD * tally.arrays
        return bool(tally.gradient_mark) or was_updated or not ledger.optimized.isdisjoint(tally.blocks)
    return True


class _Search:
    """Counts each model and each block once."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._weights: defaultdict[ModelState, set[int]] = defaultdict(set)
        for address, states in ledger.models.items():
            for state in states:
                self._weights[state].add(address)
        own = [state for state in ledger.met_models if not state.root.is_pin]
        self._seen = {id(state.model) for state in own} | ledger.own_estimators
        self._taken = {address for state in own for address in self._weights[state]}
        self._in_variables = {address for tally in ledger.tallies if not tally.root.is_pin for address in tally.blocks}

    def networks(self, *, truncated: bool) -> Iterator[tuple[SoleModel, object]]:
        ledger = self._ledger
        pinned = [state for state in ledger.met_models if state.root.is_pin and _is_wanted(state.tally, ledger)]
        for state in sorted(pinned, key=lambda state: (-len(self._weights[state]), state.steps is None)):
            new = self._weights[state] - self._taken
            if id(state.model) not in self._seen and (new or (truncated and not self._weights[state])):
                path = None if state.steps is None else path_text(state.root, state.steps)
                yield SoleModel(state.kind, self._bytes(new), state.root, path=path), state.model
                self._seen.add(id(state.model))
                self._taken |= new

    def estimators(self, pinned: list[Estimator]) -> Iterator[tuple[SoleModel, object]]:
        for estimator in sorted(pinned, key=lambda estimator: (-len(estimator.members), estimator.steps is None)):
            tallies, root = estimator.tallies, estimator.tallies[0].root
            blocks = {address for tally in tallies for address in tally.blocks}
            new = blocks - self._taken - self._in_variables
            if id(estimator.value) in self._seen or not self._is_only_copy(estimator, blocks, new):
                continue
            model = SoleModel(
                estimator.kind,
                self._bytes(new) + sum(tally.loose_bytes for tally in tallies),
                root,
                path=None if estimator.steps is None else path_text(root, estimator.steps),
                is_sized=not any(tally.has_native_memory for tally in tallies),
            )
            yield model, estimator.value
            self._seen.update([id(estimator.value), *estimator.members])
            self._taken |= new

    def _is_only_copy(self, estimator: Estimator, blocks: set[int], new: set[int]) -> bool:
        fitted = [is_fitted for identity, is_fitted in estimator.members.items() if identity not in self._seen]
        if any(fitted) or (estimator.is_dict and new):
            return True
        # Of a learner or a text pipeline, the network is what counts. The rest is batches and an optimizer.
        wraps_network = any(self._ledger.roles.get(block) is Role.PARAMETERS for block in blocks)
        return None in fitted and (estimator.is_dict or not wraps_network)

    def _bytes(self, addresses: set[int]) -> int:
        return sum(self._ledger.blocks[address][0] for address in addresses)
