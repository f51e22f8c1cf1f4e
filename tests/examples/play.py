"""Plays a notebook from `examples/` in a real kernel."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

from tests.support.kernel import Kernel

FOLDER = Path(__file__).parents[2] / "examples"


@dataclass
class Example:
    reports: list  # of the `%%gpumem` cells
    printed: str

    @property
    def fault(self):
        return self.reports[0]

    @property
    def fixed(self):
        return self.reports[-1]

    @property
    def left_share(self):
        """After over before, as the notebook prints them."""
        before, after = re.search(r"Before: (\d+) MiB\. After: (\d+) MiB", self.printed).groups()
        return int(after) / int(before)

    def check(self, rule, most_left):
        assert [it["rule"] for it in self.fault["findings"]][:1] == [rule]
        assert [it for it in self.fixed["findings"] if it["severity"] == "warning"] == []
        assert self.left_share < most_left


def play_example(name):
    reports, printed = [], ""
    with Kernel(extension=False) as kernel:
        for cell in json.loads((FOLDER / f"{name}.ipynb").read_text())["cells"]:
            if cell["cell_type"] != "code":
                continue
            source = "".join(cell["source"])
            reply = kernel.run(source)
            may_run_out = "raises-exception" in cell["metadata"].get("tags", ())
            assert reply.status == "ok" or (may_run_out and "OutOfMemory" in reply.error), reply.traceback
            printed += f"{reply.stdout}{reply.shown}\n"
            if source.startswith("%%gpumem"):
                reports.append(kernel.report())
    return Example(reports, printed)
