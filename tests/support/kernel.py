"""A real Jupyter kernel, driven as a front end drives it."""

import ast
import json
import os
import subprocess
import sys
import tempfile
import textwrap
import time
from dataclasses import dataclass, field
from pathlib import Path

from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import KernelManager

ROOT = Path(__file__).parents[2]
MIB = 2**20
GIB = 2**30

# With these, glibc hands freed blocks straight back, so RSS is a fair outside witness.
HONEST_RSS = {"MALLOC_MMAP_THRESHOLD_": "65536", "MALLOC_TRIM_THRESHOLD_": "0"}
QUIET = {"OMP_NUM_THREADS": "1", "TF_CPP_MIN_LOG_LEVEL": "3", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}


@dataclass
class Reply:
    status: str = ""
    execution_count: int = 0
    error: str = ""
    traceback: str = ""
    stdout: str = ""
    stderr: str = ""
    result: str | None = None
    displays: list = field(default_factory=list)
    payload: list = field(default_factory=list)

    @property
    def shown(self):
        """The plain text of all displays."""
        return "\n".join(display.get("text/plain", "") for display in self.displays)


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class Kernel:
    is_allowed = True

    def __init__(self, env=None, extension=True, cwd=None, launcher="ipykernel_launcher"):
        assert self.is_allowed, "mark a test that starts a kernel with `pytest.mark.kernel`"
        # A folder of its own, so that no test hears of another's crash, or writes to the user's Jupyter folder.
        self._journals = tempfile.TemporaryDirectory(prefix="gpumem-journals-")
        env = {"JUPYTER_GPUMEM_DIR": self._journals.name, **(env or {})}
        # A TCP port can be taken by a test beside this one between its choice and its use.
        self._sockets = tempfile.TemporaryDirectory(prefix="gpumem-")
        self.manager = KernelManager(transport="ipc", ip=f"{self._sockets.name}/kernel")
        self.manager._kernel_spec = KernelSpec(
            argv=[sys.executable, "-m", launcher, "-f", "{connection_file}"], language="python"
        )
        self.manager.start_kernel(
            env={**os.environ, **QUIET, **env}, cwd=cwd, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(timeout=120)
        self.pid = self.manager.provisioner.pid
        self.ok("%load_ext jupyter_gpumem" if extension else "pass")

    def run(self, code, interrupt_on=None, cell_id=None, **request):
        """The cell is interrupted once it has printed `interrupt_on`."""
        reply = Reply()
        self.client.session.metadata = {"cellId": cell_id} if cell_id else {}

        def collect(message):
            kind, content = message["msg_type"], message["content"]
            if kind == "stream":
                setattr(reply, content["name"], getattr(reply, content["name"]) + content["text"])
                if interrupt_on and interrupt_on in content["text"]:
                    self.manager.interrupt_kernel()
            elif kind == "execute_result":
                reply.result = content["data"].get("text/plain")
            elif kind in ("display_data", "update_display_data"):
                reply.displays.append(content["data"])
            elif kind == "error":
                reply.traceback += "\n".join(content["traceback"])

        answer = self.client.execute_interactive(code, output_hook=collect, stop_on_error=False, timeout=300, **request)
        content = answer["content"]
        reply.status, reply.execution_count = content["status"], content.get("execution_count", 0)
        reply.payload = content.get("payload", [])
        if reply.status == "error":
            reply.error = f"{content['ename']}: {content['evalue']}"
        return reply

    def ok(self, code):
        """Run a cell that must succeed. Code that starts with a line break is dedented first."""
        reply = self.run(textwrap.dedent(code).strip("\n") if code.startswith("\n") else code)
        assert reply.status == "ok", reply.traceback or reply.error
        return reply

    def value(self, expression):
        """Evaluate to JSON without making a cell."""
        answer = self.client.execute_interactive(
            "",
            silent=True,
            user_expressions={"v": f"__import__('json').dumps({expression})"},
            output_hook=lambda message: None,
            timeout=300,
        )["content"]["user_expressions"]["v"]
        assert answer["status"] == "ok", f"{expression}: {answer['ename']}: {answer['evalue']}"
        return json.loads(ast.literal_eval(answer["data"]["text/plain"]))

    def install(self, name):
        """Run `in_kernel/NAME.py` there, in a namespace of its own, so that no scan takes it for the user's."""
        source = Path(__file__).with_name("in_kernel").joinpath(f"{name}.py").read_text()
        self.value(f"exec(compile({source!r}, '<{name}>', 'exec'), {{'__name__': '{name}'}})")

    def report(self):
        return self.value("__import__('jupyter_gpumem').last_report().to_dict()")

    def close(self):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)
        self._journals.cleanup()
        self._sockets.cleanup()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()
