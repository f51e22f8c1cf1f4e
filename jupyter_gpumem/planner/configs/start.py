"""The way in for `plan()` and its two commands. Importing it does not import torch."""

from __future__ import annotations

import sys
from typing import Any

from jupyter_gpumem.planner.jobs.job import read_job
from jupyter_gpumem.planner.progress import Progress
from jupyter_gpumem.planner.result import Estimate


def start(model: object, progress: Progress, **keywords: Any) -> Estimate:
    job = read_job(**keywords)
    with progress() as say:
        if "transformers.modeling_utils" not in sys.modules:
            say("Importing torch and transformers")
        from jupyter_gpumem.planner.configs.plan import JobPlan

        return JobPlan(model, job, say).estimate(progress)
