"""The code that `plan()` gives for savings which a test chooses."""

import io
import tempfile
from contextlib import chdir, redirect_stderr, redirect_stdout

from accelerate.state import AcceleratorState

from jupyter_gpumem.planner.configs.plan import JobPlan
from jupyter_gpumem.planner.jobs.job import read_job
from jupyter_gpumem.planner.search import SPLITS, SavingsTrial, as_way


def way_with(model, savings, **job):
    """A batch that is split goes one sample at a time."""
    ways, savings = JobPlan(model, read_job(**job), lambda text: None)._ways, frozenset(savings)
    part = 1 if savings & SPLITS else ways.batch
    return as_way(ways, SavingsTrial(savings, part, ways.trace(savings, part)), None)


def run_code(code):
    """Gives its variables."""
    variables = {}
    AcceleratorState._reset_state(True)  # it would keep the mixed precision of an earlier trainer
    with (
        tempfile.TemporaryDirectory() as folder,
        chdir(folder),
        redirect_stdout(io.StringIO()),
        redirect_stderr(io.StringIO()),
    ):
        exec(code, variables)
    return variables
