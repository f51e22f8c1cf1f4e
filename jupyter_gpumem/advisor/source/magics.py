"""What is known about IPython's magics, by name. Any other may run Python code, and so do anything."""

from __future__ import annotations

from jupyter_gpumem.advisor.source.syntax import words

_HARMLESS_WITH_TEXT = words("html javascript latex load_ext markdown matplotlib")

# These change no variable and no file.
HARMLESS = _HARMLESS_WITH_TEXT | words("""
    autoreload config gpumem history pinfo reload_ext tensorboard unload_ext who who_ls whos xmode
""")
# These act outside Python.
SHELL = words("bash cd conda env ls mkdir pip pwd script sh system writefile")
# These, like a shell command, see a variable only as `$name` or `{name}`.
NOT_PYTHON = SHELL | _HARMLESS_WITH_TEXT
