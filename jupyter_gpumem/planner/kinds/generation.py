"""The memory of `generate`, from two short runs of it: one from the prompt, and one near the last token.

The tokens in between repeat the last one's operations, at sizes between those of the two runs. They do not raise the
peak, but they decide the gaps that a growing cache leaves in the allocator.
"""

from __future__ import annotations

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from transformers import GenerationMixin, LogitsProcessorList

from jupyter_gpumem.planner.tracing.timeline import MARK, NEVER, Block, TracedStep

_CACHE = "the cache of keys and values"
_STEADY = 3  # the first token that is made as all later ones are, and lets go of what another such token made
_MOST_TOKENS, _MOST_BLOCKS = 200, 100_000  # in the timeline; a deep model gets fewer tokens, spread as evenly


class _Enough(Exception):
    pass


def generate(model: Any, mark: Callable[[], None], prompts: dict[str, Any], tokens: int) -> None:
    """A step for the tracer, with greedy decoding."""
    left = tokens

    def count(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        nonlocal left
        mark()
        if (left := left - 1) == 0:
            raise _Enough
        return scores

    options = {"max_new_tokens": tokens, "do_sample": False, "num_beams": 1}
    with suppress(_Enough):  # Whisper's own `generate` reads the tokens, and has this one make them
        GenerationMixin.generate(model.eval(), **prompts, **options, logits_processor=LogitsProcessorList([count]))


def whole_run(trace: Callable[[int, int], TracedStep], new_tokens: int) -> TracedStep:
    """`trace` takes the tokens to skip and those to make. In the result, the nth token is made from time n to n + 1."""
    start = trace(0, min(new_tokens, _STEADY))
    blocks = _by_token(start)
    if new_tokens > _STEADY:
        first = _of_token(blocks, _STEADY)
        last = _of_token(_by_token(trace(new_tokens - _STEADY, _STEADY + 1)), _STEADY)
        blocks = [block for block in blocks if block.born < _STEADY]
        count = min(new_tokens - _STEADY + 1, _MOST_TOKENS, max(32, _MOST_BLOCKS // len(last)))
        blocks += _repeated(first, last, count)
    end = int(max(block.born for block in blocks)) + 1
    passes = [replace(block, died=min(block.died, end)) for block in blocks]
    return replace(start, passes=passes, workspaces=[replace(workspace, born=1.5) for workspace in start.workspaces])


def _by_token(step: TracedStep) -> list[Block]:
    marks = [0, *(block.born for block in step.passes if block.operation == MARK)]

    def moment(time: float) -> float:
        token = bisect_right(marks, time)
        if token >= len(marks):
            return NEVER
        return token + (time - marks[token - 1]) / (marks[token] - marks[token - 1])

    blocks = []
    for block in step.passes:
        born, died = moment(block.born), moment(block.died)
        if born != NEVER and block.operation != MARK:
            if born >= 2:  # the scores go just after the next token's mark, which may be the last one
                died = min(died, int(born) + 2)
            operation = _CACHE if died >= int(born) + 1 and len(block.shape) == 4 else block.operation
            blocks.append(replace(block, born=born, died=died, operation=operation, phase=_phase(born)))
    return blocks


def _phase(moment: float) -> str:
    return "prompt" if moment < 2 else "token"


def _of_token(blocks: list[Block], token: int) -> dict[Hashable, Block]:
    """By keys that are the same for every token, although a mask is padded for some lengths only."""
    seen: Counter[Hashable] = Counter()
    found: dict[Hashable, Block] = {}
    for block in blocks:
        if int(block.born) == token:
            kind = (block.place, block.operation, len(block.shape))
            seen[kind] += 1
            found[kind, seen[kind]] = block
    return found


def _repeated(first: dict[Hashable, Block], last: dict[Hashable, Block], count: int) -> Iterator[Block]:
    for number in range(count):
        for key, block in last.items():
            growth = block.size_bytes - first.get(key, block).size_bytes
            # Scratch that stays the same takes the same place each time.
            if growth or block.died >= _STEADY + 1 or number == count - 1:
                unit = math.gcd(block.size_bytes, growth) or 1  # so that it stays a multiple of the batch
                size = block.size_bytes - unit * (growth // unit * (count - 1 - number) // (count - 1))
                yield replace(block, size_bytes=size, born=block.born + number, died=block.died + number)
