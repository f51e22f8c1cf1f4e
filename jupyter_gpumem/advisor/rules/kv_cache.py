"""Generation's cache of keys and values outgrows the device.

## Why it costs memory

To make each new token, a transformer looks at the keys and values of all the tokens before it, in every layer.
`generate` keeps those in its KV cache, which grows with each token of each row. For a 7B model that can be half a MiB
a token, so a batch that starts well fails in the middle of its answers. Each beam is a row of its own.

## Example

```python
model.generate(prompts, max_new_tokens=500)   # 64 prompts at once
```

## Fix

Generate for fewer prompts at a time. Where the code has no batch size to edit, `cache_implementation="offloaded"` keeps
the cache in RAM if it fits there. After that come fewer beams, smaller weights and a lower `max_new_tokens`. Each
number in the report is a guess, and `%gpumem retry` finds one that runs.

## When results change

Greedy decoding gives the same answers in smaller batches, though each is padded to the longest of its own batch.
Sampling draws other answers. Fewer beams may find other answers, and fewer new tokens cut the answers
short.

## False alarms

The figure is for answers of the greatest length that the call allows. Yours may end sooner. For a loop of your own that
passes `past_key_values` on, it is for all of that loop's turns, or for twice the tokens so far if those are not known.
"""

from __future__ import annotations

from collections.abc import Iterator

from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.analyses.step import MeasuredStep, failed_step, generation_of
from jupyter_gpumem.advisor.phrases import rows_of
from jupyter_gpumem.advisor.proof.conditions import change, offer
from jupyter_gpumem.advisor.rule import Cause, Claim, Rule
from jupyter_gpumem.advisor.switches.table import fixes_for, suggested_batch
from jupyter_gpumem.model.facts.jobs import Generation
from jupyter_gpumem.model.report import Finding, Fix
from jupyter_gpumem.model.sizes import format_size, on_device
from jupyter_gpumem.sizing import steps
from jupyter_gpumem.sizing.cards import FULL_SHARE

CODE = "kv-cache"

_LEAST_SHARE = 1 / 3  # of the step; where the cache is less, reading the prompts is what takes the memory
_LONG_PROMPT_SHARE = 3 / 4  # of all tokens; where the prompt is more, the finding advises a shorter one


def check(evidence: Evidence) -> Iterator[Claim]:
    job, step = generation_of(evidence), failed_step(evidence)
    if job is None or step is None or not job.model.transformer:
        return
    token_bytes = steps.cache_bytes(job.model)
    cache_bytes = job.rows * steps.cached_tokens(job.model.transformer, job.most_tokens) * token_bytes
    if cache_bytes < _LEAST_SHARE * step.whole:
        return
    fixes = _fixes(evidence, job)
    batch = suggested_batch(evidence, step, fixes)
    finding = Finding(
        CODE,
        "warning",
        _message(job, step, cache_bytes, batch),
        why=_why(job, token_bytes),
        bytes=cache_bytes,
        device=step.device,
        location=evidence.failed_line,
        suggested_batch=batch,
        fixes=tuple(fixes),
        standing=False,
    )
    needed_bytes = step.earlier + step.held + step.whole
    yield Claim(finding, shortfall=max(1, round(needed_bytes - FULL_SHARE * step.limit)))


def _is_mostly_prompt(job: Generation) -> bool:
    return job.prompt_tokens > _LONG_PROMPT_SHARE * job.most_tokens


def _message(job: Generation, step: MeasuredStep, cache_bytes: int, batch: int | None) -> str:
    message = f"The KV cache for {rows_of(job.rows)} of {job.most_tokens:,} tokens takes {format_size(cache_bytes)}"
    room = f"{format_size(max(0, step.room))} that it has {on_device(step.device)}"
    if cache_bytes > step.room:
        message += f", more than the {room}"
    else:
        message += f" of the {room}, and leaves too little to work in"
    if batch:
        message += f"; as a guess, try a batch of {batch}"
    return message


def _why(job: Generation, token_bytes: int) -> str:
    why = f"The model keeps {format_size(token_bytes)} of keys and values for each token of each row."
    if _is_mostly_prompt(job):
        why += f" The prompt is {job.prompt_tokens:,} tokens long."
    else:
        why += f" It failed at token {job.tokens:,}, the prompt included."
    if job.rows > job.prompts:
        why += f" Each prompt has {job.rows // job.prompts} rows, for its beams or answers."
    return why


def _fixes(evidence: Evidence, job: Generation) -> list[Fix]:
    fixes = fixes_for(evidence, "cache")
    if job.is_by_hand:
        title = f"Stop before {job.tokens:,} tokens, or drop the oldest from the cache"
        fixes.append(offer(title, change("the answers differ")))
    if _is_mostly_prompt(job) or not fixes:
        if job.rows == 1:
            title = "Use a shorter prompt: of a conversation, keep only the latest turns"
        else:
            title = "Use shorter prompts, or a model with smaller weights"
        fixes.append(offer(title, change("the answers differ")))
    return fixes


RULE = Rule(CODE, check, Cause("cache"), order=75, while_running=False)
