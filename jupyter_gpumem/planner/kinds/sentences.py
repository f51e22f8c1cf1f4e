"""The models of sentence-transformers. A sample is a text to embed, or in training a pair of texts that match."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
import transformers
from torch.nn import functional

from jupyter_gpumem.planner.checkpointing import switch_name
from jupyter_gpumem.planner.code.lines import call, paragraphs
from jupyter_gpumem.planner.code.script import Script
from jupyter_gpumem.planner.code.training import trainers_arguments, training_loop
from jupyter_gpumem.planner.errors import PlanError
from jupyter_gpumem.planner.jobs.job import Job
from jupyter_gpumem.planner.jobs.recipe import PassSettings
from jupyter_gpumem.planner.jobs.source import Source
from jupyter_gpumem.planner.kinds.kind import Built, ModelKind, precision, unknown
from jupyter_gpumem.planner.kinds.pretrained import adapter_targets, enable_checkpointing, from_config, longest_text

_USUAL_LENGTH = 512


class Sentences(ModelKind):
    def name(self, source: Source, model: Any) -> str:
        return f"a SentenceTransformer of {type(model).__name__}"

    def build(self, source: Source, dtype: torch.dtype, *, trains: bool, as_loaded: bool) -> Any:
        # That library leaves out the decoder of T5 and its kin.
        is_halved = source.config.model_type in ("t5", "mt5", "umt5")
        loader = transformers.AutoModelForTextEncoding if is_halved else transformers.AutoModel
        return from_config(loader, source.config, dtype, as_loaded=as_loaded)

    def adapter_settings(self, model: Any, rank: int, targets: tuple[str, ...]) -> dict[str, Any]:
        return {"r": rank, **adapter_targets(model, targets)}

    def completed(self, job: Job, source: Source, model: Any) -> Job:
        most = longest_text(model)
        if job.new_tokens:
            raise PlanError("This model generates embeddings, and no text. Leave `new_tokens` out.")
        if job.length > most:
            raise PlanError(f"{type(model).__name__} has {most:,} positions, so it cannot take {job.length:,} tokens.")
        return replace(job, length=job.length or min(source.text_length or _USUAL_LENGTH, most))

    def most_length(self, job: Job, source: Source, model: Any) -> int:
        return longest_text(model)

    def assumptions(self, job: Job, model: Any) -> Iterator[str]:
        if job.trains:
            yield "a pair of texts in each sample, as `MultipleNegativesRankingLoss` takes them"
        else:
            yield "`encode`, which gathers the embeddings in RAM"

    def splitting(self, job: Job) -> str:
        """Accumulation would leave each text fewer negatives. The cached loss is for one card."""
        return "cached-loss" if job.trains and not job.parallel else super().splitting(job)

    def run(self, built: Built, passes: PassSettings, batch: int, *, is_padded: bool) -> Any:
        model = built.model.train(passes.trains)
        if passes.checkpointing:
            enable_checkpointing(model)
        with precision(passes), torch.set_grad_enabled(passes.trains):
            if not passes.trains:  # `encode` keeps one batch's tokens until it has those of the next
                return [_tokens_and_embeddings(built, batch, passes.length) for _ in range(2)]
            _, first = _tokens_and_embeddings(built, batch, passes.length)
            if "cached-loss" in passes.switches:  # it goes back through each part before it starts on the next
                return first.sum()
            scores = first @ _tokens_and_embeddings(built, batch, passes.length)[1].T
            return functional.cross_entropy(scores, unknown(model, batch))

    def torch_code(self, script: Script) -> str:
        if not script.job.trains:
            encoding = [f"embeddings = embedder.encode(texts, batch_size={script.part})"]
            return paragraphs(*self._start(script), encoding)
        lines = ["dataset = list(zip(texts, texts))", f"model = {_loss(script)}"]
        length = script.recipe.passes.length
        lines.append(f'options = dict(padding=True, truncation=True, max_length={length}, return_tensors="pt")')
        if script.recipe.passes.checkpointing:
            lines.append(f'embedder.{switch_name(script.model)}_enable({{"use_reentrant": False}})')
        preparing = [
            "tokens = [embedder.tokenizer(list(column), **options) for column in batch]",
            'columns = [dict(column.to("cuda")) for column in tokens]',
        ]
        loop = training_loop(script, preparing, "model(columns, None)", *_batch_and_times(script))
        return paragraphs(*self._start(script), [*lines, *loop])

    def trainer_code(self, script: Script) -> str:
        if not script.job.trains:
            return ""
        arguments = "sentence_transformers.SentenceTransformerTrainingArguments"
        lines = [
            'dataset = datasets.Dataset.from_dict({"anchor": texts, "positive": texts})',
            f"loss = {_loss(script)}",
            *trainers_arguments(script, arguments, *_batch_and_times(script)),
            "sentence_transformers.SentenceTransformerTrainer(embedder, arguments, dataset, loss=loss).train()",
        ]
        return paragraphs(*self._start(script, "datasets"), lines)

    def _start(self, script: Script, *libraries: str) -> list[list[str]]:
        length = script.recipe.passes.length
        if script.bitsandbytes_options:
            libraries += ("transformers",)
        if script.job.trains:
            libraries += ("sentence_transformers.losses as losses",)
        opening = list(script.opening("sentence_transformers", *libraries))
        data = ["# Made-up texts. Put your own here.", f'texts = ["a " * {length}] * {script.samples}']
        return [opening, list(self._loading(script)), data]

    def _loading(self, script: Script) -> Iterator[str]:
        recipe = script.recipe
        settings = f'"dtype": torch.{recipe.dtype}'
        if options := script.bitsandbytes_options:
            yield call("quantization = transformers.BitsAndBytesConfig", *map("=".join, options))
            settings += ', "quantization_config": quantization'
        yield from script.asking_for_a_name()
        arguments = (script.name, 'device="cuda"', f"model_kwargs={{{settings}}}")
        yield call("embedder = sentence_transformers.SentenceTransformer", *arguments)
        yield f"embedder.max_seq_length = {recipe.passes.length}"
        if recipe.lora:
            yield from script.adapter(self.adapter_settings(script.model, recipe.lora, script.job.lora_targets))
            yield "embedder.add_adapter(adapter)"
        if recipe.lora and recipe.dtype != "float32":
            yield "for weight in embedder.parameters():  # the adapter is trained in float32"
            yield "    if weight.requires_grad:"
            yield "        weight.data = weight.data.float()"


def _tokens_and_embeddings(built: Built, batch: int, length: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The tokens are pooled by their mean, which takes the most."""
    mask = unknown(built.model, batch, length)
    tokens = built.called(input_ids=unknown(built.model, batch, length), attention_mask=mask)[0]
    return tokens, functional.normalize((tokens * mask.unsqueeze(-1).to(tokens.dtype)).sum(dim=1))


def _is_cached(script: Script) -> bool:
    return "cached-loss" in script.recipe.passes.switches


def _batch_and_times(script: Script) -> tuple[int, int]:
    return (script.job.batch, 1) if _is_cached(script) else (script.part, script.times)


def _loss(script: Script) -> str:
    if _is_cached(script):
        return f"losses.CachedMultipleNegativesRankingLoss(embedder, mini_batch_size={script.part})"
    return "losses.MultipleNegativesRankingLoss(embedder)"
