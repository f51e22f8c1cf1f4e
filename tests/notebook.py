"""A kernel that can start over without a new process, and plays small notebooks with a known fault."""

import math
import textwrap
from dataclasses import dataclass
from pathlib import Path

from tests.kernel import HONEST_RSS, Kernel

START_OVER = """
def _start_over(shell):
    import gc, jupyter_gpumem.shell.ipython_compat
    shell.extension_manager.unload_extension("jupyter_gpumem")
    jupyter_gpumem.shell.ipython_compat.drop_outputs_and_errors(shell)
    shell.config.pop("GpuMem", None)
    shell.reset(new_session=True)
    gc.collect()
_start_over(get_ipython())
"""
NUMBERS = """
def _numbers(value):
    value = value.state_dict() if hasattr(value, "state_dict") else value
    if isinstance(value, (dict, list, tuple)):
        return [n for item in (value.values() if isinstance(value, dict) else value) for n in _numbers(item)]
    flat = __import__("torch").as_tensor(value).detach().double().flatten()
    return flat[:: len(flat) // 500 + 1].tolist()
"""
MARK = "  # <-"


@dataclass
class Played:
    cells: dict  # source by execution count
    marked: set  # the execution count and line of each `# <-`
    report: dict  # of the last cell
    warnings: list  # of all cells
    shown: str

    @property
    def first(self):
        assert self.report["findings"], self.report
        return self.report["findings"][0]


class Notebook(Kernel):
    def __init__(self, cwd, env=None):
        super().__init__({**HONEST_RSS, **(env or {})}, cwd=cwd)
        self.folder = Path(cwd)

    def restart(self, extension=True):
        reply = self.run(START_OVER, silent=True)
        assert reply.status == "ok", reply.traceback
        self.ok("%load_ext jupyter_gpumem" if extension else "pass")

    def play(self, *cells):
        """Run the cells. A line that ends in `# <-` is one that a finding may point at."""
        played = Played({}, set(), {}, [], "")
        for cell in cells:
            lines = textwrap.dedent(cell).strip("\n").split("\n")
            source = "\n".join(line.removesuffix(MARK) for line in lines)
            reply = self.ok(source)
            played.cells[reply.execution_count] = source
            played.marked |= {(reply.execution_count, n) for n, line in enumerate(lines, 1) if line.endswith(MARK)}
            played.report = self.report()
            assert not played.report["problems"]
            played.warnings += [it for it in played.report["findings"] if it["severity"] == "warning"]
            played.shown += reply.shown
        return played

    def replay(self, played, fix):
        """Start over, and run the same cells with the fix's edits."""
        self.restart()
        edits = {edit["execution_count"]: edit["source"] for edit in fix["edits"]}
        return self.play(*(played.cells | edits).values())

    def numbers(self, expression):
        """A sample of the numbers in a tensor, a model, or a container of them."""
        self.run(NUMBERS, silent=True)
        return self.value(f"_numbers({expression})")

    def check_fix(self, played, rule, holder, results):
        """The finding names the holder and a marked line, and its first fix ends it and keeps the results."""
        finding = played.first
        assert (finding["rule"], finding["severity"], finding["holder"]) == (rule, "warning", holder)
        assert (finding["location"]["execution_count"], finding["location"]["line"]) in played.marked
        assert rule in played.shown
        assert len([it for it in played.report["findings"] if it["severity"] == "warning"]) == 1
        fix = finding["fixes"][0]
        assert fix["edits"] and fix["keeps_results"], fix
        before = self.numbers(results)
        fixed = self.replay(played, fix)
        assert fixed.warnings == []
        after = self.numbers(results)
        assert len(before) == len(after) > 0
        assert math.dist(before, after) <= 1e-4 * math.hypot(*before)
        return "\n".join(edit["source"] for edit in fix["edits"])
