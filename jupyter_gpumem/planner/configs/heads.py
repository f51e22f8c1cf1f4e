"""Which model a config stands for, and the batch that it takes."""

from __future__ import annotations

import inspect
from typing import Any, NamedTuple

import torch
import transformers

from jupyter_gpumem.planner.configs.job import PlanError


class Head(NamedTuple):
    loader: str  # the name of transformers' class
    mapping: str  # and of its table of models
    adapter_task: str | None  # PEFT's name for the task
    predicts_tokens: bool = True
    generates: bool = False
    takes_images: bool = False


SEQUENCES = Head("AutoModelForSeq2SeqLM", "SEQ_TO_SEQ_CAUSAL_LM", "SEQ_2_SEQ_LM", generates=True)
_MASKED = Head("AutoModelForMaskedLM", "MASKED_LM", None)
_CAUSAL = Head("AutoModelForCausalLM", "CAUSAL_LM", "CAUSAL_LM", generates=True)
_IMAGES = Head("AutoModelForImageClassification", "IMAGE_CLASSIFICATION", None, False, takes_images=True)
_TEXTS = Head("AutoModelForSequenceClassification", "SEQUENCE_CLASSIFICATION", "SEQ_CLS", False)


def head_of(config: Any) -> Head:
    """The one that the checkpoint was saved with, or else the first that its architecture has."""
    classes = {}
    for head in (SEQUENCES, _MASKED, _CAUSAL, _IMAGES, _TEXTS):
        if type(config) in (mapping := getattr(transformers, f"MODEL_FOR_{head.mapping}_MAPPING")):
            found = mapping[type(config)]
            classes[head] = {it.__name__ for it in (found if isinstance(found, (tuple, list)) else [found])}
    saved = [head for head, names in classes.items() if names.intersection(config.architectures or ())]
    is_decoder = getattr(config, "is_decoder", False)
    usual = [it for it in classes if it is not _TEXTS and not (it is _MASKED and is_decoder)]
    if getattr(config, "is_encoder_decoder", False):  # its decoder alone would pass for a causal model
        usual = [it for it in usual if it is SEQUENCES]
    if not saved + usual:
        raise PlanError(
            f"A {config.model_type or type(config).__name__} model is no language model and no image classifier."
            " Build it on the `meta` device, and use `estimate()`."
        )
    return (saved + usual)[0]


def most_positions(model: Any) -> int | None:
    for name, module in model.named_modules():
        # RoBERTa's positions start after its padding index.
        if name.endswith("position_embeddings") and getattr(module, "padding_idx", None) is not None:
            return int(module.num_embeddings - module.padding_idx - 1)
    most = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    return most if type(most) is int and most > 0 else None


def image_config(config: Any) -> tuple[int, int]:
    """Its channels, and the side that it was trained at."""
    config = getattr(config, "vision_config", config)
    side = getattr(config, "image_size", None) or 224
    return getattr(config, "num_channels", 3), max(side) if isinstance(side, (list, tuple)) else side


def must_interpolate(model: Any, side: int) -> bool:
    takes_it = "interpolate_pos_encoding" in inspect.signature(model.forward).parameters
    return takes_it and side != image_config(model.config)[1]


def unknown(model: Any, *shape: int, dtype: torch.dtype = torch.long) -> torch.Tensor:
    """Inside a trace: an input whose values the model cannot read, because it is made from a fake weight."""
    return next(model.parameters()).new_empty(shape, dtype=dtype)  # type: ignore[no-any-return]


def training_batch(head: Head, model: Any, batch: int, length: int, is_padded: bool) -> dict[str, Any]:
    if head.takes_images:
        images = unknown(model, batch, image_config(model.config)[0], length, length, dtype=model.dtype)
        more = {"interpolate_pos_encoding": True} if must_interpolate(model, length) else {}
        return {"pixel_values": images, "labels": unknown(model, batch), **more}
    tokens = unknown(model, batch, length)
    mask = {"attention_mask": unknown(model, batch, length)} if is_padded else {}
    return {"input_ids": tokens, "labels": tokens if head.predicts_tokens else unknown(model, batch), **mask}
