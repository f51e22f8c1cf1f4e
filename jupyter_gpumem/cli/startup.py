"""`jupyter gpumem enable` and `disable`: one file in the startup folder of IPython's profile.

An entry in `InteractiveShellApp.extensions` would mean editing the user's config file, which is a program, and any
other config file that sets that list would replace it.
"""

from __future__ import annotations

from pathlib import Path

from IPython.core.profiledir import ProfileDir
from IPython.paths import get_ipython_dir

from jupyter_gpumem.cli.errors import CannotRun

_NAME = "50-jupyter-gpumem.py"
_MARK = "# Written by `jupyter gpumem enable`."
# It runs in the user's namespace, so it binds no name. All of the user's environments share the profile.
_CODE = f"""{_MARK} `jupyter gpumem disable` removes it.
if hasattr(get_ipython(), "kernel") and __import__("importlib.util").util.find_spec("jupyter_gpumem"):
    get_ipython().extension_manager.load_extension("jupyter_gpumem")
"""


def enable() -> str:
    try:
        profile = Path(get_ipython_dir(), "profile_default")
        path = _own_file(Path(ProfileDir.create_profile_dir(str(profile)).startup_dir))
        path.write_text(_CODE, encoding="utf-8")
    except OSError as error:
        raise CannotRun(f"cannot write to IPython's profile: {error}") from None
    return f"Every notebook now loads jupyter-gpumem, from the next start of its kernel. The file for that is {path}."


def disable() -> str:
    try:
        path = _own_file(Path(get_ipython_dir(), "profile_default", "startup"))
        if not path.exists():
            return f"Nothing has changed, since `jupyter gpumem enable` has left no file in {path.parent}."
        path.unlink()
    except OSError as error:
        raise CannotRun(f"cannot change IPython's profile: {error}") from None
    return "New kernels no longer load jupyter-gpumem by themselves. `%load_ext jupyter_gpumem` still does."


def _own_file(folder: Path) -> Path:
    path = folder / _NAME
    if path.exists() and not path.read_bytes().startswith(_MARK.encode()):
        raise CannotRun(f"{path} was not written by this command, so it is left as it is. Rename it, and try again.")
    return path
