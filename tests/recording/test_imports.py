"""The memory of an import is blamed on no graph."""

from jupyter_gpumem.model.evidence import Snapshot
from jupyter_gpumem.model.holdings import Holding, Part
from jupyter_gpumem.model.paths import Root
from jupyter_gpumem.probes.devices import Devices
from jupyter_gpumem.probes.frameworks.tensorflow.tapes import Tapes
from jupyter_gpumem.recording.snapshots.unread_nodes import with_estimates
from jupyter_gpumem.recording.span import Span
from tests.support.kernel import MIB

HEAVY = """import builtins
builtins.sample()
table = b"x" * 2**26
builtins.sample()"""


def test_only_what_is_taken_during_an_import_counts_for_it(tmp_path, monkeypatch):
    devices = Devices()
    span = Span(devices.read())
    (tmp_path / "heavy_library.py").write_text(HEAVY)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("builtins.sample", lambda: span.add(devices.read()), raising=False)
    before = b"x" * 2**26
    del __import__("heavy_library").table
    after = before * 2
    span.add(devices.read())
    assert 60 * MIB < span.imported_bytes < 68 * MIB < len(after)


def test_an_estimate_of_unread_nodes_leaves_imports_out():
    losses = Holding(Root("losses"), (), "list", identity=1, length=40, owned={})
    unread = Part(frozenset([0]), "ram", 100 * MIB, is_graph=True)
    last = Snapshot(levels={"ram": 300 * MIB}, imported_bytes=200 * MIB)
    now = Snapshot(holdings=(losses,), unread=(unread,), levels={"ram": 380 * MIB}, imported_bytes=270 * MIB)
    assert with_estimates(now, last, Span({})).holdings[0].owned_graph_bytes == 10 * MIB


def test_the_size_of_a_tape_leaves_imports_out():
    tapes, tape = Tapes(), Holding(Root("tape"), (), "GradientTape", identity=1, length=None, owned={}, has_tape=True)
    tapes.sized(Snapshot(levels={"ram": 300 * MIB}, imported_bytes=200 * MIB))
    now = Snapshot(holdings=(tape,), levels={"ram": 380 * MIB}, imported_bytes=270 * MIB)
    assert tapes.sized(now).saved_bytes == 10 * MIB
