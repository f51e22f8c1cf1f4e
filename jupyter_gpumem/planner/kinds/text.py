"""Language models, with or without experts, and classifiers of texts. A sample is a row of tokens."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from jupyter_gpumem.planner.code.script import Script
from jupyter_gpumem.planner.errors import PlanError
from jupyter_gpumem.planner.jobs.job import Job
from jupyter_gpumem.planner.jobs.recipe import PassSettings
from jupyter_gpumem.planner.jobs.source import Source
from jupyter_gpumem.planner.kinds.kind import unknown
from jupyter_gpumem.planner.kinds.pretrained import Pretrained, longest_text, most_positions

_USUAL_LENGTH, _USUAL_NEW_TOKENS = 512, 256


class Text(Pretrained):
    def with_lengths(self, job: Job, model: Any) -> Job:
        name, most = type(model).__name__, most_positions(model) or 2**62
        if job.trains or model.config.is_encoder_decoder:
            length = job.length or min(_USUAL_LENGTH, most)
            new_tokens = 0 if job.trains else job.new_tokens or min(_USUAL_NEW_TOKENS, most)
            if (longest := max(length, new_tokens)) > most:
                raise PlanError(f"{name} has {most:,} positions, so it cannot take {longest:,} tokens.")
            return replace(job, length=length, new_tokens=new_tokens)
        # The prompt and the answer have one set of positions.
        length = job.length or min(_USUAL_LENGTH, max(1, most - (job.new_tokens or most // 2)))
        new_tokens = job.new_tokens or max(1, min(_USUAL_NEW_TOKENS, most - length))
        if length + new_tokens > most:
            raise PlanError(
                f"{name} has {most:,} positions, and {length:,} tokens of prompt with {new_tokens:,} new ones"
                " need more."
            )
        return replace(job, length=length, new_tokens=new_tokens)

    def most_length(self, job: Job, source: Source, model: Any) -> int:
        return longest_text(model) - (0 if model.config.is_encoder_decoder else job.new_tokens)

    def training_batch(self, model: Any, passes: PassSettings, batch: int, *, is_padded: bool) -> dict[str, Any]:
        tokens = unknown(model, batch, passes.length)
        mask = {"attention_mask": unknown(model, batch, passes.length)} if is_padded else {}
        return {"input_ids": tokens, "labels": unknown(model, batch) if self.classifies else tokens, **mask}

    def prompts(self, model: Any, passes: PassSettings, batch: int, skipped: int) -> dict[str, Any]:
        answers, length = {}, passes.length
        if not model.config.is_encoder_decoder:
            length += skipped
        elif skipped:  # `generate` puts the start token before them
            answers["decoder_input_ids"] = unknown(model, batch, skipped)
        return {**answers, "input_ids": unknown(model, batch, length), "attention_mask": unknown(model, batch, length)}

    def made_up_data(self, script: Script) -> list[str]:
        length = script.recipe.passes.length
        labels = f', "labels": {0 if self.classifies else "row"}' if script.job.trains else ""
        return [
            f"# Made-up data. Put your own here, with at most {length} tokens in a sample.",
            f"rows = torch.randint(10, 50, ({script.samples}, {length}))",
            f'dataset = [{{"input_ids": row, "attention_mask": torch.ones_like(row){labels}}} for row in rows]',
        ]


SEQUENCES = Text(
    loader="AutoModelForSeq2SeqLM", mapping="SEQ_TO_SEQ_CAUSAL_LM", adapter_task="SEQ_2_SEQ_LM", generates=True
)
MASKED = Text(loader="AutoModelForMaskedLM", mapping="MASKED_LM")
CAUSAL = Text(loader="AutoModelForCausalLM", mapping="CAUSAL_LM", adapter_task="CAUSAL_LM", generates=True)
CLASSIFIER = Text(
    loader="AutoModelForSequenceClassification",
    mapping="SEQUENCE_CLASSIFICATION",
    adapter_task="SEQ_CLS",
    classifies=True,
)
