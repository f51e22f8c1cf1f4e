"""Values and calls as Python."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

_WIDTH = 100


def literal(value: object) -> str:
    text = repr(value)
    return text if '"' in text or "\\" in text else text.replace("'", '"')


def keywords(settings: dict[str, Any]) -> list[str]:
    """A config's keys are the user's text, so one that is no name must not pass for code."""
    return [
        f"{key}={literal(value)}" if key.isidentifier() else f"**{literal({key: value})}"
        for key, value in settings.items()
    ]


def call(start: str, *arguments: str) -> str:
    line = f"{start}({', '.join(arguments)})"
    if len(line) <= _WIDTH:
        return line
    return "\n".join([f"{start}(", *indented(f"{argument}," for argument in arguments), ")"])


def indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def paragraphs(*parts: Iterable[str]) -> str:
    return "\n\n".join(filter(None, map("\n".join, parts)))


def backward_line(*, is_scaled: bool) -> str:
    """With `is_scaled`, it goes through a `GradScaler` called `scaler`, and so do `update_lines`."""
    return "scaler.scale(loss).backward()" if is_scaled else "loss.backward()"


def update_lines(*, is_scaled: bool) -> list[str]:
    return ["scaler.step(optimizer)", "scaler.update()"] if is_scaled else ["optimizer.step()"]


def random_floats(shape: tuple[int, ...], dtype: str) -> str:
    arguments = [str(side) for side in shape]
    if dtype != "float32":
        arguments.append(f"dtype=torch.{dtype}")
    return f"torch.rand({', '.join(arguments)})"
