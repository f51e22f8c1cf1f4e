"""The switches of transformers' `generate`, and of the TRL trainers that call it."""

from __future__ import annotations

import math
from functools import partial

from jupyter_gpumem.advisor.analyses.account import free_ram
from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.analyses.step import MeasuredStep, failed_step
from jupyter_gpumem.advisor.fixes.libraries import transformers as edits
from jupyter_gpumem.advisor.proof.conditions import change
from jupyter_gpumem.advisor.proof.switches import only_moves
from jupyter_gpumem.advisor.switches.row import BATCH, AppliedSwitch, Lowering, Switch
from jupyter_gpumem.model.facts.jobs import Generation
from jupyter_gpumem.model.report import RAM
from jupyter_gpumem.sizing import steps

_COPIES_IN_RAM = 3  # of the cache: pinned memory is rounded up, and kept for reuse


def _generation(evidence: Evidence) -> tuple[MeasuredStep, Generation] | None:
    step, job = failed_step(evidence), evidence.facts.job
    return (step, job) if step and isinstance(job, Generation) and not job.is_by_hand else None


def _offloaded_cache(evidence: Evidence) -> AppliedSwitch | None:
    """Only where it is known to fit: a kernel that fills its RAM is killed."""
    if (found := _generation(evidence)) is None:
        return None
    step, job = found
    cache = job.rows * job.most_tokens * steps.cache_bytes(job.model)
    if not job.can_offload or step.device == RAM or _COPIES_IN_RAM * cache >= free_ram(evidence):
        return None
    return AppliedSwitch(
        title="keep the cache in RAM, which is slower",
        edit=partial(edits.set_generation_argument, name="cache_implementation", value='"offloaded"'),
        conditions=[only_moves("the cache")],
        batch=step.batch if job.tokens > job.prompt_tokens else 1,  # or else reading the prompts is what failed
    )


def _fewer_beams(evidence: Evidence) -> Lowering | None:
    if (found := _generation(evidence)) is None:
        return None
    step, job = found

    def to(beams: int) -> AppliedSwitch:
        return AppliedSwitch(
            title=f"use fewer beams, with `num_beams={beams}`",
            edit=partial(edits.set_generation_argument, name="num_beams", value=beams),
            example="",
        )

    most = min(job.beams - 1, max(job.answers, math.floor(job.beams * step.most_share)))
    guess = max(job.answers, min(most, math.floor(job.beams * step.guessed_share)))
    return Lowering(name="beams", failed=job.beams, most=most, guess=guess, least=job.answers, to=to)


def _fewer_tokens(evidence: Evidence) -> Lowering | None:
    if (found := _generation(evidence)) is None:
        return None
    _, job = found
    made = job.new_tokens - (job.most_tokens - job.tokens)  # when it failed
    trainer = evidence.facts.trainer

    def to(tokens: int) -> AppliedSwitch:
        if trainer and "max_completion_length" in trainer.sizes:
            edit = partial(edits.set_training_arguments, max_completion_length=tokens)
        else:
            edit = partial(edits.limit_new_tokens, job=job, tokens=tokens)
        return AppliedSwitch(title=f"generate at most {tokens:,} new tokens", edit=edit, example="")

    least = max(1, job.fewest_new_tokens)
    most = min(made, job.new_tokens - 1)
    return Lowering(
        name="new tokens", failed=job.new_tokens, most=most, guess=max(least, made // 2), least=least, to=to
    )


def _fewer_completions(evidence: Evidence) -> Lowering | None:
    """GRPO and RLOO generate for a whole optimizer step at once, so accumulation would undo a smaller batch."""
    found, trainer = _generation(evidence), evidence.facts.trainer
    if found is None or trainer is None or trainer.is_evaluating or "num_generations" not in trainer.sizes:
        return None
    step, _ = found
    # Each step must have whole groups of answers to one prompt.
    group = trainer.sizes["num_generations"]
    unit = group // math.gcd(group, trainer.accumulation)

    def whole_groups(batch: int) -> int:
        return max(unit, batch - batch % unit)

    def to(batch: int) -> AppliedSwitch:
        return AppliedSwitch(
            title=f"use `per_device_train_batch_size={whole_groups(batch)}`",
            edit=partial(edits.set_batch_arguments, per_device_train_batch_size=whole_groups(batch)),
            conditions=[change("each optimizer step learns from fewer prompts, so training takes another path")],
            example="",
        )

    return Lowering(name=BATCH, failed=step.batch, most=step.most, guess=whole_groups(step.guess), least=unit, to=to)


SWITCHES = (
    Switch(
        name="fewer-completions",
        library="TRL",
        written="GRPOConfig(per_device_train_batch_size=4)",
        saves="the KV cache of the answers that one step generates",
        cost="Each optimizer step learns from fewer prompts.",
        keeps_results=False,
        order=20,
        helps=("cache", "batch"),
        offer=_fewer_completions,
    ),
    Switch(
        name="offloaded-cache",
        library="transformers",
        written='generate(..., cache_implementation="offloaded")',
        saves="the KV cache of all layers but two",
        cost="The answers stay the same, and come more slowly. The cache takes RAM.",
        keeps_results=True,
        order=40,
        helps=("cache",),
        offer=_offloaded_cache,
    ),
    Switch(
        name="fewer-beams",
        library="transformers",
        written="generate(..., num_beams=2)",
        saves="the KV cache, in step with the beams",
        cost="The search is narrower, so the answers may differ.",
        keeps_results=False,
        order=55,
        helps=("cache", "batch"),
        offer=_fewer_beams,
    ),
    Switch(
        name="fewer-tokens",
        library="transformers, TRL",
        written="max_new_tokens=128",
        saves="the KV cache of the later tokens",
        cost="Longer answers are cut short.",
        keeps_results=False,
        order=80,
        helps=("cache",),
        offer=_fewer_tokens,
    ),
)
