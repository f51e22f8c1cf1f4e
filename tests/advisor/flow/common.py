"""Runs the interpreter on small cells, and gives its records in forms that a test can write out."""

import ast
import textwrap

from jupyter_gpumem.advisor.flow.interpreter import analyse
from jupyter_gpumem.advisor.flow.values import Const
from jupyter_gpumem.model.evidence import Code

SETUP = "import torch\nfrom torch import nn\nnet, x = nn.Linear(4, 1), torch.ones(4)"


def run(*cells, files=None, models=(), stopped_at=None):
    """The cells come after SETUP, and are numbered from 1. An error ended the last of them at `stopped_at`."""
    texts = [SETUP, *(textwrap.dedent(cell).strip("\n") for cell in cells)]
    codes = [Code(text, execution_count=count) for count, text in enumerate(texts[:-1])]
    codes.append(Code(texts[-1], execution_count=len(cells), stopped_at=stopped_at))
    modules = {name: Code(text, file=f"{name}.py") for name, text in (files or {}).items()}
    return analyse(codes, modules.get, frozenset(models))


def variable(record, name):
    return record.notebook.variables[name]


def only(record, name):
    """The one object that a variable stands for."""
    (target,) = variable(record, name).objects
    return target


def literals(value):
    """The constants that it may be."""
    assert all(isinstance(target, Const) for target in value.objects)
    return [target.literal for target in value.objects]


def constants(record, name):
    return literals(variable(record, name))


def effects(record):
    """The kind and the code of each effect after SETUP."""
    own = (effect for effect in record.effects if effect.place.top.code.execution_count != 0)
    return [(effect.kind, ast.unparse(effect.node)) for effect in own]


def kinds(record):
    return [kind for kind, _ in effects(record)]


def calls(record):
    """The names of the calls into libraries after SETUP."""
    return [call.name for call in record.calls if call.place.top.code.execution_count != 0]
