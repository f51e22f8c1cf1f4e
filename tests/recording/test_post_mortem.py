import sys

import pytest

from tests.support.kernel import HONEST_RSS, Kernel
from tests.support.small_net import CAP, LEAK, SETUP, blamed

pytestmark = [pytest.mark.kernel, pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS")]

# With less than a few MiB, a bare kernel can die while it formats the error. The extension keeps room of its own.
ROOM_FOR_THE_TRACEBACK = """
import mmap
def keep_room(shell, spare=mmap.mmap(-1, 2**23)):
    show = shell.showtraceback
    shell.showtraceback = lambda *args, **more: spare.close() or show(*args, **more)
keep_room(get_ipython())
"""


@pytest.mark.parametrize("loaded", [True, False])
def test_a_failed_allocation_is_explained_with_no_memory_left(loaded):
    with Kernel(HONEST_RSS, extension=loaded) as kernel:
        kernel.ok(f"{SETUP}{'' if loaded else ROOM_FOR_THE_TRACEBACK}\n{CAP}")
        reply = kernel.run(LEAK.format(steps=200))
        assert "allocate memory" in reply.error
        shown = reply.shown if loaded else kernel.ok("%load_ext jupyter_gpumem").shown
        assert all(fact in shown for fact in ("A request for 2.00 MiB failed", "is a leak", "`kept`", "%gpumem free"))
        assert blamed(kernel.report()) == ("missing-no-grad", "kept", 3)
        assert kernel.value("__import__('sys').last_type.__name__") == "RuntimeError"


def test_one_request_that_could_never_fit_is_not_called_a_leak(notebook):
    reply = notebook.run("import numpy\ntable = numpy.ones((2**20, 2**20))")
    assert notebook.report()["out_of_memory"] == {"device": "ram", "requested_bytes": 2**43, "cause": None}
    assert "8.00 TiB" in reply.shown and "No leak was found" in reply.shown
