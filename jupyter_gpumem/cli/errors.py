"""Why a notebook could not be run."""

from importlib.util import find_spec


class CannotRun(Exception):
    """Its text is one line that names the cause."""


def need_packages(purpose: str, *names: str) -> None:
    if missing := [name for name in names if find_spec(name) is None]:
        raise CannotRun(f'{purpose} needs {", ".join(missing)}: pip install "jupyter-gpumem[cli]"')
