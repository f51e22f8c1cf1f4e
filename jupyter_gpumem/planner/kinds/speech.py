"""Speech recognition with Whisper. A sample is always 30 seconds of sound, and its length is that of its transcript."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from jupyter_gpumem.planner.code.lines import random_floats
from jupyter_gpumem.planner.code.script import Script
from jupyter_gpumem.planner.errors import PlanError
from jupyter_gpumem.planner.jobs.job import Job
from jupyter_gpumem.planner.jobs.recipe import PassSettings
from jupyter_gpumem.planner.jobs.source import Source
from jupyter_gpumem.planner.kinds.kind import unknown
from jupyter_gpumem.planner.kinds.pretrained import Pretrained

_USUAL_TOKENS = 128
_START_TOKENS = 4  # the start, the language, the task, and whether there are timestamps


class Speech(Pretrained):
    is_padded = False

    def takes(self, config: Any) -> bool:
        return bool(config.model_type == "whisper")

    def with_lengths(self, job: Job, model: Any) -> Job:
        name, most = type(model).__name__, model.config.max_target_positions - (0 if job.trains else _START_TOKENS)
        if job.length and not job.trains:
            raise PlanError(f"{name} hears 30 seconds at a time, so leave `length` out. `new_tokens` limits its text.")
        tokens = job.length or job.new_tokens or min(_USUAL_TOKENS, most)
        if tokens > most:
            raise PlanError(f"{name} has room for {most:,} tokens of text, so it cannot take {tokens:,}.")
        return replace(job, length=tokens) if job.trains else replace(job, new_tokens=tokens)

    def most_length(self, job: Job, source: Source, model: Any) -> int:
        return int(model.config.max_target_positions) if job.trains else 0

    def training_batch(self, model: Any, passes: PassSettings, batch: int, *, is_padded: bool) -> dict[str, Any]:
        return {"input_features": _sounds(model, batch), "labels": unknown(model, batch, passes.length)}

    def prompts(self, model: Any, passes: PassSettings, batch: int, skipped: int) -> dict[str, Any]:
        text = unknown(model, batch, _START_TOKENS - 1 + skipped)  # `generate` puts the start token before them
        return {"input_features": _sounds(model, batch), "decoder_input_ids": text}

    def floats_in_sample(self, model: Any, passes: PassSettings) -> int:
        bands, frames = _spectrogram(model.config)
        return bands * frames

    def made_up_data(self, script: Script) -> list[str]:
        length, dtype, trains = script.recipe.passes.length, script.recipe.dtype, script.job.trains
        limit = f", with at most {length} tokens in a transcript" if trains else ""
        labels = f', "labels": torch.randint(10, 50, ({length},))' if trains else ""
        return [
            f"# Made-up data. Put your processor's features here, in {dtype}{limit}.",
            f"sounds = {random_floats((script.samples, *_spectrogram(script.model.config)), dtype)}",
            f'dataset = [{{"input_features": sound{labels}}} for sound in sounds]',
        ]


def _spectrogram(config: Any) -> tuple[int, int]:
    """Its bands and its frames. The encoder makes one position of two frames."""
    return config.num_mel_bins, 2 * config.max_source_positions


def _sounds(model: Any, batch: int) -> Any:
    return unknown(model, batch, *_spectrogram(model.config), dtype=model.dtype)


# It has no task for PEFT, whose wrapper for sequences would pass `input_ids`.
SPEECH = Speech(loader="AutoModelForSpeechSeq2Seq", mapping="SPEECH_SEQ_2_SEQ", generates=True)
