"""Gets the config: from an object, a folder or the hub. No weights are fetched, and no code from the hub is run."""

from __future__ import annotations

import copy
import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import transformers

from jupyter_gpumem.model.facts.values import HUB_NAME
from jupyter_gpumem.planner.errors import PlanError
from jupyter_gpumem.planner.jobs.files import Files
from jupyter_gpumem.planner.jobs.job import DTYPES
from jupyter_gpumem.planner.jobs.pipeline import INDEX, PipelineConfig, config_of_pipeline, read_pipeline
from jupyter_gpumem.planner.progress import Say

_HUB_NAME = re.compile(rf"(?:https://(?:huggingface|hf)\.co/)?({HUB_NAME})(?:/tree/main)?/?")
_CONFIG = "config.json"


@dataclass(frozen=True, kw_only=True)
class Source:
    config: Any  # transformers' config, or a `PipelineConfig`
    name: str = ""  # what `from_pretrained` takes; empty for a config that was given as an object
    has_weights: bool = False
    saved_dtype: str = ""  # empty where the config does not say, or has a type that only quantized weights have
    quantization: dict[str, Any] = field(default_factory=dict)
    unties: bool = False  # the checkpoint has an output layer of its own, though its class's config ties that
    embeds_texts: bool = False  # it was saved by sentence-transformers
    text_length: int = 0  # at which that library cuts its texts, where the model says


def find_source(model: object, say: Say) -> Source:
    classes = {kind.__name__ for kind in type(model).__mro__}
    if "DiffusionPipeline" in classes:
        return _of_live_pipeline(model)
    if "SentenceTransformer" in classes:
        return _of_live_embedder(model)
    if isinstance(config := getattr(model, "config", model), transformers.PretrainedConfig):
        config = copy.deepcopy(config)  # building a model writes to its config
        config.dtype = getattr(model, "dtype", None)  # a model's own, which a cast does not note in its config
        if isinstance(model, transformers.PreTrainedModel):  # its config still names the checkpoint's class
            config.architectures = [type(model).__name__]
        return _of_config(config)
    if not isinstance(model, (str, os.PathLike)):
        raise PlanError(
            f"model must be a hub name, a folder or a transformers config, not {type(model).__name__}."
            " For a model of your own, use `estimate()`."
        )
    text = os.fspath(model).strip()
    if text and os.path.exists(path := os.path.expanduser(text)):
        return _from_disk(Path(path))
    # What is meant as a path is not sent to the hub.
    if not (isinstance(model, str) and (match := _HUB_NAME.fullmatch(text)) and not text.endswith(".json")):
        raise PlanError(f"{text!r:.200} is no folder here, and no hub name like 'openai-community/gpt2'.")
    say(f"Fetching the config of {match[1]}")
    return replace(_read(Files(match[1])), name=match[1], has_weights=True)


def _of_config(config: Any) -> Source:
    dtype = getattr(config, "dtype", None) or getattr(config.get_text_config(), "dtype", None)
    settings = getattr(config, "quantization_config", None) or {}
    quantization = dict(settings if isinstance(settings, dict) else settings.to_dict())
    return Source(config=config, saved_dtype=_name_of(dtype), quantization=quantization)


def _of_pipeline(config: PipelineConfig) -> Source:
    """diffusers loads float32, whatever was saved. Which parts are quantized, and how, is not followed."""
    return Source(config=config, quantization={"quant_method": "of a pipeline"} if config.is_quantized else {})


def _of_live_pipeline(pipe: Any) -> Source:
    return replace(_of_pipeline(config_of_pipeline(pipe)), saved_dtype=_name_of(pipe.dtype))


def _of_live_embedder(embedder: Any) -> Source:
    inner = next((module for module in embedder.modules() if isinstance(module, transformers.PreTrainedModel)), None)
    if inner is None:
        raise PlanError("This SentenceTransformer has no transformers model inside. Use `estimate()` for it.")
    return replace(find_source(inner, print), embeds_texts=True, text_length=embedder.max_seq_length or 0)


def _name_of(dtype: object) -> str:
    name = str(dtype).removeprefix("torch.")
    return name if name in DTYPES else ""


def _from_disk(path: Path) -> Source:
    if path.is_dir() and not (path / _CONFIG).is_file() and not (path / INDEX).is_file():
        if (path / "adapter_config.json").is_file():
            raise PlanError(f"The folder {path} has an adapter, and no config.json. Plan its base model, with `lora`.")
        raise PlanError(f"The folder {path} has no config.json.")
    if not path.is_dir() and path.suffix != ".json":
        raise PlanError(f"{path} is no config. Pass the folder that has the model's config.json.")
    path = path.parent if path.name in (_CONFIG, INDEX) else path
    patterns = ("*.safetensors", "pytorch_model*.bin", "*/diffusion_pytorch_model*")
    has_weights = any(any(path.glob(pattern)) for pattern in patterns)
    return replace(_read(Files(str(path))), name=str(path), has_weights=has_weights)


def _read(files: Files) -> Source:
    try:
        config = transformers.AutoConfig.from_pretrained(
            files.name, trust_remote_code=False, local_files_only=files.only_local
        )
        saved = config.get_config_dict(files.name, local_files_only=True)[0]
    except Exception as error:
        if (index := files.optional(INDEX)) is None:
            raise files.refusal(error) from None
        return _of_pipeline(read_pipeline(files, index))
    unties = saved.get("tie_word_embeddings") is False and getattr(config, "tie_word_embeddings", False)
    source = replace(_of_config(config), unties=unties)
    # A cross-encoder has such a list too, but pools nothing.
    modules = files.optional("modules.json")
    if isinstance(modules, list) and any("Pooling" in str(module) for module in modules):
        settings = files.optional("sentence_bert_config.json") or {}
        return replace(source, embeds_texts=True, text_length=settings.get("max_seq_length") or 0)
    return source
