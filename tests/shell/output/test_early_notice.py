import pytest

from tests.support.kernel import MIB
from tests.support.screen import CELL, Screen
from tests.support.small_net import needed

SETUP = """
import time, numpy as np
from IPython.display import clear_output, display
from jupyter_gpumem.shell.extension import current
def is_shown():
    notice = current().notices._early
    return notice is not None and notice._stop_watching is not None
"""
# It grows until the warning has first appeared, and then for 12 more steps.
LOOP = """
kept, left = [], 12
while left:
    kept.append(np.ones(2**17 if is_shown() or len(kept) > 60 else 2**18))
    left -= is_shown()
    assert len(kept) < 400
    STEP
"""
STEPS = {
    "at once": "clear_output(); print(left); time.sleep(0.07)",
    "waiting, and then text": "clear_output(wait=True); print(left); time.sleep(0.07)",
    "a picture, and then waiting": "display(left); clear_output(wait=True); time.sleep(0.07)",
}


@pytest.fixture
def cramped(notebook):
    notebook.ok(SETUP)
    notebook.ok(f"%config GpuMem.ram_limit = {needed(notebook.report()) + 200 * MIB}")
    return notebook


def warnings_at_last_clears(screen):
    return [sum("filling up" in text for text in texts) for texts in screen.before_clears[-8:]]


@pytest.mark.parametrize("name", STEPS)
def test_the_warning_outlasts_each_clear_and_leaves_the_users_output_alone(cramped, name):
    screen = Screen().run(cramped, LOOP.replace("STEP", STEPS[name]))
    assert warnings_at_last_clears(screen) == [1] * 8
    assert screen.wiped_by_us <= 1  # before the first warning, nothing watches for a clear that waits
    assert "0" in map(str.strip, screen.texts()) and not any("filling up" in text for text in screen.texts())
    assert cramped.value("'send' in vars(get_ipython().display_pub.session)") is False


@pytest.mark.parametrize("wait", [False, True])
def test_a_widget_that_is_cleared_beside_it_gets_no_copy(cramped, wait):
    pytest.importorskip("ipywidgets")
    cramped.ok("from ipywidgets import Output\nout = Output()")
    step = f"time.sleep(0.07)\n    with out: clear_output(wait={wait}); print(left)"
    screen = Screen().run(cramped, LOOP.replace("STEP", step))
    assert warnings_at_last_clears(screen) == [1] * 8 and len(screen.areas[CELL]) <= 4
    assert [text for text in screen.texts() if text not in screen.texts(CELL)] == ["0\n"]


@pytest.mark.parametrize("wait", [False, True])
def test_a_loop_inside_a_widget_has_it_there(cramped, wait):
    pytest.importorskip("ipywidgets")
    loop = LOOP.replace("STEP", f"clear_output(wait={wait}); print(left); time.sleep(0.07)").replace("\n", "\n    ")
    screen = Screen().run(cramped, f"from ipywidgets import Output\nwith Output():{loop}")
    assert warnings_at_last_clears(screen) == [1] * 8 and screen.wiped_by_us <= 1
