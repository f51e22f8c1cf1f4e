"""The config of a diffusers pipeline: its class, and the class and the config of each of its parts."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
import transformers

from jupyter_gpumem.planner.errors import PlanError
from jupyter_gpumem.planner.jobs.files import Files, needs_code

INDEX = "model_index.json"


class PipelinePart(NamedTuple):
    kind: Any  # its class
    config: Any  # transformers' config, or the dictionary that diffusers has


@dataclass(frozen=True, kw_only=True)
class PipelineConfig:
    kind: Any
    models: Mapping[str, PipelinePart]
    schedulers: Mapping[str, PipelinePart]
    tokenizers: tuple[str, ...]  # their names
    settings: Mapping[str, Any]  # the pipeline's own

    @property
    def is_quantized(self) -> bool:
        configs = (part.config for part in self.models.values())
        return any(
            (config if isinstance(config, dict) else vars(config)).get("quantization_config") for config in configs
        )


def read_pipeline(files: Files, index: Any) -> PipelineConfig:
    if find_spec("diffusers") is None:
        raise PlanError(f"{files.name} is a diffusers pipeline, and planning it needs that package.")
    if not isinstance(index, dict):
        raise PlanError(f"{INDEX} of {files.name} does not list the parts of a pipeline.")
    entries = {name: entry for name, entry in index.items() if not name.startswith("_")}
    parts = {name: entry for name, entry in entries.items() if isinstance(entry, list) and all(entry)}
    models, schedulers = {}, {}
    for name, (library, class_name) in parts.items():
        if "scheduler" in name:
            config = files.required(f"{name}/scheduler_config.json")
            schedulers[name] = PipelinePart(_class_of(files, library, class_name), config)
        elif not any(word in class_name for word in ("Tokenizer", "Processor", "FeatureExtractor")):
            kind, config = _class_of(files, library, class_name), files.required(f"{name}/config.json")
            is_of_transformers = issubclass(kind, transformers.PreTrainedModel)
            models[name] = PipelinePart(kind, kind.config_class.from_dict(config) if is_of_transformers else config)
    return PipelineConfig(
        kind=_class_of(files, "diffusers", index.get("_class_name")),
        models=models,
        schedulers=schedulers,
        tokenizers=tuple(name for name in parts if name.startswith("tokenizer")),
        settings={name: entry for name, entry in entries.items() if not isinstance(entry, list)},
    )


def _class_of(files: Files, library: str, name: object) -> Any:
    import diffusers

    # A part of one pipeline alone, such as a safety checker, has that pipeline's module as its library.
    module = {"diffusers": diffusers, "transformers": transformers}.get(library)
    module = module or getattr(diffusers.pipelines, library, None)
    if module is None or not isinstance(name, str):
        raise PlanError(needs_code(files.name))
    if not isinstance(found := getattr(module, name, None), type):
        raise PlanError(f"diffusers {diffusers.__version__} does not know {name} of {files.name}. Try a later version.")
    return found


def config_of_pipeline(pipe: Any) -> PipelineConfig:
    present = {name: part for name, part in pipe.components.items() if part is not None}
    return PipelineConfig(
        kind=type(pipe),
        models={name: _part(part) for name, part in present.items() if isinstance(part, torch.nn.Module)},
        schedulers={name: _part(part) for name, part in present.items() if "scheduler" in name},
        tokenizers=tuple(name for name in present if name.startswith("tokenizer")),
        settings={name: value for name, value in pipe.config.items() if name not in pipe.components and name[0] != "_"},
    )


def _part(part: Any) -> PipelinePart:
    return PipelinePart(type(part), copy.deepcopy(dict(part.config) if isinstance(part.config, dict) else part.config))
