"""The `%gpumem plan` line for the job that ran out of GPU memory, where its options can describe that job."""

from __future__ import annotations

from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.analyses.step import MeasuredStep, failed_step
from jupyter_gpumem.model.facts.jobs import Generation, Loading
from jupyter_gpumem.model.facts.values import Model, Optimizer
from jupyter_gpumem.model.sizes import MIB

_Options = dict[str, object]
_FLOATS = ("float32", "float16", "bfloat16")
_SMALL_HEADS = ("ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering")


def plan_line(evidence: Evidence) -> str | None:
    device, job = evidence.failed_device or "", evidence.facts.job
    if not device.startswith("cuda") or not (limit := evidence.memory[device].limit):
        return None
    options: _Options | None
    if isinstance(job, Loading):  # what it is loaded for is not known yet
        name, options = job.hub_name, {"dtype": job.dtype if job.dtype in _FLOATS else ""}
    elif isinstance(job, Generation):
        name, options = job.model.hub_name, _generation(job)
    elif (step := failed_step(evidence)) and step.model and step.trains:
        name, options = step.model.hub_name, _training(step, step.model)
    else:
        return None
    if not name or options is None:
        return None
    options["memory"] = f"{limit // MIB}MiB"  # the error holds on to the card, so the plan is for an empty one
    words = [f"--{flag}" if value is True else f"--{flag} {value}" for flag, value in options.items() if value]
    return " ".join(["%gpumem plan", name, *words])


def _generation(job: Generation) -> _Options | None:
    if _is_vision_language(job.model):
        return None
    return {
        "task": "generate",
        "batch": job.rows,
        "length": 0 if job.model.convolves else job.prompt_tokens,  # a speech model has no prompt
        "new-tokens": max(job.most_tokens, job.tokens + 1) - job.prompt_tokens,
        **_weights(job.model),
    }


def _training(step: MeasuredStep, model: Model) -> _Options | None:
    adapter = model.adapter
    if _is_vision_language(model) or (adapter and not adapter.rank):
        return None
    is_mixed = model.dtype != step.half_type or bool(step.trainer and step.trainer.mixed)
    return {
        "batch": step.batch,
        "length": _length(step),
        "classifier": model.kind.endswith(_SMALL_HEADS),
        "optimizer": _optimizer(step.optimizer) if step.optimizer else "",
        "lora": adapter.rank if adapter else 0,
        "lora-targets": ",".join(adapter.targets) if adapter else "",
        "checkpointing": model.is_checkpointed,
        "mixed": step.half_type if is_mixed else "",
        **_weights(model),
    }


def _is_vision_language(model: Model) -> bool:
    """Its tokens stand for both the text and the images, which a plan takes apart."""
    return model.spatial_axes > 1 and model.kind.endswith("ForConditionalGeneration")


def _length(step: MeasuredStep) -> int:
    if len(step.shape) == 4:
        return max(step.shape[2:])
    token_counts = [array.shape[1] for array in step.inputs if len(array.shape) == 2 and array.dtype == "int64"]
    if len(step.shape) == 2:
        return max(step.shape[1], *token_counts, step.lengths.longest if step.lengths else 0)
    return max(token_counts, default=0)  # of a transcript


def _optimizer(optimizer: Optimizer) -> str:
    if optimizer.kind.lower() in ("adafactor", "sgd"):
        return optimizer.kind.lower()
    if optimizer.is_8_bit:
        return "adamw_8bit"
    return "adamw_fused" if optimizer.is_fused else ""


def _weights(model: Model) -> _Options:
    dtype = model.loaded_dtype if model.loaded_bits or model.dtype not in _FLOATS else model.dtype
    return {"dtype": dtype if dtype in _FLOATS else "", "bits": model.loaded_bits}
