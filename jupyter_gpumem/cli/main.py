"""The command's arguments. Everything is checked before a kernel starts, since a notebook may run for hours."""

from __future__ import annotations

import argparse
import io
import json
import math
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import NoReturn

from jupyter_gpumem.cli.errors import CannotRun, need_packages
from jupyter_gpumem.model.sizes import parse_size
from jupyter_gpumem.planner.configs.start import start
from jupyter_gpumem.planner.errors import PlanError
from jupyter_gpumem.planner.jobs.options import SUMMARY, add_options, keywords
from jupyter_gpumem.planner.progress import in_log

_EXIT_CODES = (
    "Exit status 0: no warning. 1: a warning, an out-of-memory failure, or a peak over --max-peak. "
    "2: the notebook could not be run to its end."
)

_PLAN_EXIT_CODES = (
    "Exit status 0: it fits, or there is no limit. 1: it does not fit. 2: it could not be planned, or that is unknown."
)


class _CommandLineParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message.rstrip('.')}. See `{self.prog} --help`.\n")


def main(arguments: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # a CI log need not be UTF-8
            stream.reconfigure(errors="backslashreplace")
    parser = _parser()
    options = parser.parse_args(arguments)
    commands = {"plan": _plan, "run": _run, "kernels": _kernels, "enable": _switch, "disable": _switch}
    return commands[options.command](parser, options)


def _kernels(parser: argparse.ArgumentParser, options: argparse.Namespace) -> int:
    from jupyter_gpumem.probes.counters.nvml import Nvml
    from jupyter_gpumem.probes.kernels import kernels
    from jupyter_gpumem.render.kernels import kernel_parts
    from jupyter_gpumem.render.text import parts_text

    on_gpu = Nvml().processes()
    print(parts_text(kernel_parts(kernels(on_gpu), os.getpid(), has_gpu=on_gpu is not None)))
    return 0


def _switch(parser: argparse.ArgumentParser, options: argparse.Namespace) -> int:
    from jupyter_gpumem.cli.startup import disable, enable

    try:
        print(enable() if options.command == "enable" else disable())
    except CannotRun as error:
        parser.exit(2, f"{parser.prog}: {error}\n")
    return 0


def _plan(parser: argparse.ArgumentParser, options: argparse.Namespace) -> int:
    try:
        plan = start(options.model, in_log, **keywords(options))
        print(json.dumps(plan.to_dict(), indent=2) if options.json else repr(plan))
    except PlanError as error:
        parser.exit(2, f"{parser.prog}: {error}\n")
    except KeyboardInterrupt:
        parser.exit(130, f"{parser.prog}: stopped.\n")
    if plan.fits is None and plan.budget is not None:
        return 2
    return 1 if plan.fits is False else 0


def _run(parser: argparse.ArgumentParser, options: argparse.Namespace) -> int:
    try:
        need_packages("running a notebook", "nbclient", "nbformat", "ipykernel")
        from jupyter_gpumem.cli.reading import read_notebook

        notebook = read_notebook(options.notebook)
        paths = [path for path in (options.json, options.html) if path]
        _check_outputs(options.notebook, paths, force=options.force)
    except CannotRun as error:
        parser.exit(2, f"{parser.prog}: {error}\n")
    from jupyter_gpumem.cli.run import Outputs, run

    # CI cancels a job with SIGTERM. The kernel must end with us, and the reports so far are still worth writing.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    outputs = Outputs(json=options.json, html=options.html, source=options.source, force=options.force)
    return run(notebook, options.kernel, outputs, max_peak=options.max_peak, max_wait_s=options.max_wait)


def _parser() -> argparse.ArgumentParser:
    parser = _CommandLineParser(prog="jupyter gpumem", description="Finds what fills a notebook's GPU memory or RAM.")
    with suppress(PackageNotFoundError):  # a checkout that is not installed
        parser.add_argument("--version", action="version", version=version("jupyter-gpumem"))
    summary = "Run a notebook without a browser, and report its memory. The file is left unchanged."
    commands = parser.add_subparsers(required=True, dest="command")
    run = commands.add_parser("run", help=summary, description=summary, epilog=_EXIT_CODES, allow_abbrev=False)
    run.add_argument("notebook", type=Path, metavar="NOTEBOOK", help="an .ipynb, or a .py with `# %%%%` cells")
    run.add_argument("--json", type=Path, metavar="FILE", help="write the cells' reports as a JSON list")
    run.add_argument("--html", type=Path, metavar="FILE", help="write the history as one page that opens offline")
    run.add_argument("--max-peak", type=_size, metavar="SIZE", help="fail if RAM or a GPU peaks above this, as in 8GiB")
    run.add_argument(
        "--max-wait",
        type=_seconds,
        default=math.inf,
        metavar="SECONDS",
        help="after the last cell, end the notebook's threads and child processes if they take longer than this",
    )
    code = run.add_mutually_exclusive_group()
    for flag, source, words in (
        ("--source", "whole", "put whole cells, unmasked, into the files and the log"),
        ("--no-source", "none", "leave all code out of the files and the log"),
    ):
        code.add_argument(flag, dest="source", action="store_const", const=source, default="findings", help=words)
    run.add_argument("--force", action="store_true", help="replace files that are not reports of this command")
    run.add_argument("--kernel", metavar="NAME", help="the kernel to use in place of the notebook's own")
    plan = commands.add_parser(
        "plan", help=f"{SUMMARY}.", description=f"{SUMMARY}.", epilog=_PLAN_EXIT_CODES, allow_abbrev=False
    )
    add_options(plan)
    plan.add_argument("--json", action="store_true", help="print the plan as JSON")
    for name, words in (
        ("kernels", "List your kernels on this machine, with their RAM and GPU memory."),
        ("enable", "Load the extension in every notebook."),
        ("disable", "Undo `enable`."),
    ):
        commands.add_parser(name, help=words, description=words)
    return parser


def _size(text: str) -> int:
    try:
        return parse_size(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _seconds(text: str) -> float:
    with suppress(ValueError):
        if float(text) > 0:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0")


def _check_outputs(notebook: Path, outputs: list[Path], *, force: bool) -> None:
    from jupyter_gpumem.render.export import check_replaceable

    if len({os.path.realpath(output) for output in outputs}) < len(outputs):
        raise CannotRun(f"--json and --html both name {outputs[0]}.")
    for path in outputs:
        folder = os.path.dirname(os.path.realpath(path))
        if os.path.exists(path) and not os.path.isfile(path):
            raise CannotRun(f"cannot write {path}: it is not a regular file.")
        if path.suffix.lower() in (".ipynb", ".py") or (os.path.exists(path) and path.samefile(notebook)):
            raise CannotRun(f"will not write a report to {path}, since that names a notebook.")
        if not os.path.isdir(folder):
            raise CannotRun(f"cannot write {path}: there is no folder {folder}.")
        if not os.access(folder, os.W_OK):
            raise CannotRun(f"cannot write {path}: the folder {folder} is read-only.")
        try:
            if not force:
                check_replaceable(path)
        except OSError as error:
            raise CannotRun(f"will not replace {path}: {error.strerror}.") from None
