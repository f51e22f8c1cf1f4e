"""The settings, as the recorder reads them."""

from __future__ import annotations

import re
from dataclasses import dataclass

from jupyter_gpumem.model.report import Finding
from jupyter_gpumem.model.sizes import MIB

_IGNORED_LINE = re.compile(r"#\s*gpumem:\s*ignore\b")


@dataclass
class Options:
    warn_above: int = 32 * MIB
    ram_limit: int | None = None
    guard: bool = False
    always_report: bool = False
    ignore: tuple[str, ...] = ()

    def ignores(self, finding: Finding) -> bool:
        line = finding.location.text if finding.location else None
        return finding.rule in self.ignore or bool(line and _IGNORED_LINE.search(line))
