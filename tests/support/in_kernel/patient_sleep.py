"""Makes `time.sleep` in a cell wait until the extension has caught up with the cell.

A test of what is seen while a cell runs sleeps at the moment that matters. It then passes however the machine schedules
the sampler's thread.
"""

import os
import sys
import threading
import time

MOST_LAG_BYTES = 4 * 2**20
LONGEST_WAIT_S = 20

real_sleep, kernel_pid = time.sleep, os.getpid()


def is_behind(caller):
    extension = sys.modules.get("jupyter_gpumem.shell.extension")
    recorder = extension and extension.current() and extension.current().recorder
    if not recorder or (run := recorder.run) is None:
        return False
    from jupyter_gpumem.probes.frames import running_stack
    from jupyter_gpumem.recording.live.interrupter import is_good_moment

    sampled = run.span.levels
    if any(
        it.level - sampled.get(device, 0) >= MOST_LAG_BYTES for device, it in recorder.devices.read(exact=False).items()
    ):
        return True
    stack = recorder.workspace.from_users_code(running_stack(caller))
    is_traced = sys.gettrace() or sys.getprofile()
    return bool(stack) and is_good_moment(stack) and run.pacer.is_due() and not is_traced


def sleep(seconds):
    real_sleep(seconds)
    if threading.current_thread() is threading.main_thread() and os.getpid() == kernel_pid:
        deadline = time.monotonic() + LONGEST_WAIT_S
        while is_behind(sys._getframe(1)) and time.monotonic() < deadline:
            real_sleep(0.002)


time.sleep = sleep
