"""TensorFlow's answers to a scan."""

from __future__ import annotations

from collections.abc import Iterator

from jupyter_gpumem.model.evidence import Forward, Snapshot
from jupyter_gpumem.probes.frames import Stack
from jupyter_gpumem.probes.frameworks.tensorflow.forward import forward_in
from jupyter_gpumem.probes.frameworks.tensorflow.objects import library_types, mark_gradients
from jupyter_gpumem.probes.frameworks.tensorflow.tapes import Tapes
from jupyter_gpumem.probes.scan.kinds import Kinds, LibraryType
from jupyter_gpumem.probes.scan.ledger import Ledger
from jupyter_gpumem.probes.scan.reader import Reader


class TensorFlowReader(Reader):
    def __init__(self) -> None:
        self._tapes = Tapes()

    def types(self) -> Iterator[LibraryType]:
        return library_types()

    def assign_roles(self, ledger: Ledger) -> None:
        mark_gradients(ledger)

    def forward(self, stack: Stack) -> Forward | None:
        return forward_in(stack, Kinds(self.types()))

    def with_hidden_memory(self, snapshot: Snapshot) -> Snapshot:
        return self._tapes.sized(snapshot)


READER = TensorFlowReader
