"""A scan of some objects in the test's own process."""

from jupyter_gpumem.model.paths import Root
from jupyter_gpumem.probes.frameworks import Readers
from jupyter_gpumem.probes.scan.scanner import scan
from jupyter_gpumem.probes.scan_thread import on_scan_thread


def scanned(budget_s=30, **variables):
    roots = [(Root(name), value) for name, value in variables.items()]
    return on_scan_thread(lambda: scan(roots, Readers().loaded(), budget_s=budget_s, first=variables))


def mebibytes(**variables):
    """What they keep alive together."""
    snapshot = scanned(**variables)
    assert snapshot.unreadable == ()
    return sum(snapshot.reached.values()) / 2**20
