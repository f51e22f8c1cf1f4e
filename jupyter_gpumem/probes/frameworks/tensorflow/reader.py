"""TensorFlow's answers to a scan."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from jupyter_gpumem.model.evidence import Snapshot
from jupyter_gpumem.model.facts.jobs import Call, Facts
from jupyter_gpumem.model.facts.values import Described
from jupyter_gpumem.probes.frames import Stack
from jupyter_gpumem.probes.frameworks.tensorflow.calls import outermost_call
from jupyter_gpumem.probes.frameworks.tensorflow.loops import read_loop
from jupyter_gpumem.probes.frameworks.tensorflow.objects import array_of, is_tensor, library_types, mark_gradients
from jupyter_gpumem.probes.frameworks.tensorflow.steps import steps_so_far
from jupyter_gpumem.probes.frameworks.tensorflow.tapes import Tapes
from jupyter_gpumem.probes.scan.kinds import LibraryType
from jupyter_gpumem.probes.scan.ledger import Ledger
from jupyter_gpumem.probes.scan.reader import Describer, OnSteps, Reader


class TensorFlowReader(Reader):
    def __init__(self) -> None:
        self._tapes = Tapes()

    def types(self) -> Iterator[LibraryType]:
        return library_types()

    def describe(self, value: object, describer: Describer) -> Described | None:
        return array_of(value) if is_tensor(value) else None

    def assign_roles(self, ledger: Ledger) -> None:
        mark_gradients(ledger)

    def outermost_call(self, stack: Stack, describer: Describer) -> Call | None:
        return outermost_call(stack, describer.kinds)

    def read_failure(self, facts: Facts, stack: Stack, describer: Describer) -> Facts:
        call = outermost_call(stack, describer.kinds)
        return replace(facts, outermost=call, phase="forward") if call else read_loop(facts, stack, describer)

    @contextmanager
    def counting_steps(self, variables: Mapping[str, object], on_steps: OnSteps) -> Iterator[None]:
        before = steps_so_far(variables.values())
        try:
            yield
        finally:
            after = steps_so_far(variables.values())
            steps = sum(max(0, count - before.get(optimizer, 0)) for optimizer, count in after.items())
            on_steps(steps, is_now=False)

    def with_hidden_memory(self, snapshot: Snapshot) -> Snapshot:
        return self._tapes.sized(snapshot)


READER = TensorFlowReader
