"""The code of a way for the user's own step: a loop around that step."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from jupyter_gpumem.planner.code.lines import backward_line, indented, literal, paragraphs, update_lines
from jupyter_gpumem.planner.savings import Savings


@dataclass(frozen=True, kw_only=True)
class OwnLoop:
    savings: Savings
    sizes: Mapping[str, Any]  # the keywords of the step, with the batch of one pass
    times: int  # the passes that make up one batch
    optimizer_class: str  # empty if nothing is trained
    checkpointing: Sequence[str]  # the lines that switch it on
    device: str
    half_type: torch.dtype

    def code(self) -> str:
        given = "`step`, `model` and `optimizer` are" if self.optimizer_class else "`step` and `model` are"
        opening = [f"# {given} what you gave to estimate().", "import torch"]
        checkpointing = self.checkpointing if "checkpointing" in self.savings else ()
        return paragraphs(opening, checkpointing, self._training() if self.optimizer_class else self._inference())

    def _call(self) -> str:
        """A value that is not a plain number is left to a variable of the keyword's name."""
        values = {
            name: literal(size) if type(size) in (int, float, bool) else name for name, size in self.sizes.items()
        }
        return f"step({', '.join(f'{name}={value}' for name, value in values.items())})"

    def _forward(self, line: str) -> list[str]:
        if "mixed-precision" not in self.savings:
            return [line]
        return [f'with torch.autocast("{self.device}", dtype={self.half_type}):', *indented([line])]

    def _inference(self) -> Iterator[str]:
        yield f"for _ in range({self.times}):"
        yield from indented(self._forward(self._call()))

    def _training(self) -> Iterator[str]:
        yield from self._new_optimizer()
        is_scaled = "mixed-precision" in self.savings and self.half_type is torch.float16
        if is_scaled:
            yield f'scaler = torch.amp.GradScaler("{self.device}")'
        share = f" / {self.times}" if self.times > 1 else ""
        passes = self._forward(f"loss = {self._call()}{share}")
        passes.append(backward_line(is_scaled=is_scaled))
        if self.times > 1:
            passes = [f"for _ in range({self.times}):", *indented(passes)]
        update = update_lines(is_scaled=is_scaled)
        yield "model.train()"
        yield "for _ in range(2):  # put your own number of steps here"
        yield from indented(["optimizer.zero_grad()", *passes, *update])

    def _new_optimizer(self) -> Iterator[str]:
        if "fused" in self.savings:
            yield 'groups = [group | {"fused": True, "foreach": None} for group in optimizer.param_groups]'
            yield f"optimizer = torch.optim.{self.optimizer_class}(groups, fused=True)  # its state starts anew"
        elif "adafactor" in self.savings:
            yield 'weights = [weight for group in optimizer.param_groups for weight in group["params"]]'
            yield "optimizer = torch.optim.Adafactor(weights)"
