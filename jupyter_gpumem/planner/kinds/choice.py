"""Which kind of model a config stands for."""

from __future__ import annotations

from typing import Any

import transformers

from jupyter_gpumem.planner.errors import PlanError
from jupyter_gpumem.planner.jobs.pipeline import PipelineConfig
from jupyter_gpumem.planner.jobs.source import Source
from jupyter_gpumem.planner.kinds.images import IMAGES
from jupyter_gpumem.planner.kinds.kind import Kind
from jupyter_gpumem.planner.kinds.pretrained import Pretrained
from jupyter_gpumem.planner.kinds.sentences import Sentences
from jupyter_gpumem.planner.kinds.speech import SPEECH
from jupyter_gpumem.planner.kinds.text import CAUSAL, CLASSIFIER, MASKED, SEQUENCES
from jupyter_gpumem.planner.kinds.vision_language import VISION_LANGUAGE

_KINDS = (SPEECH, VISION_LANGUAGE, SEQUENCES, MASKED, CAUSAL, IMAGES, CLASSIFIER)


def kind_of(source: Source, classifies: bool) -> Kind:
    if classifies:
        if type(source.config) not in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
            raise PlanError("transformers has no classifier of texts for this model, so leave `classifier` out.")
        return CLASSIFIER
    if isinstance(source.config, PipelineConfig):
        from jupyter_gpumem.planner.kinds.diffusion import Diffusion  # which imports diffusers

        return Diffusion()
    return Sentences() if source.embeds_texts else _pretrained_kind(source.config)


def _pretrained_kind(config: Any) -> Pretrained:
    """The one that the checkpoint was saved with, or else the first that its architecture has."""
    classes: dict[Pretrained, set[str]] = {}
    for kind in _KINDS:
        mapping = getattr(transformers, f"MODEL_FOR_{kind.mapping}_MAPPING")
        if type(config) in mapping and kind.takes(config):
            found = mapping[type(config)]
            classes[kind] = {
                model_class.__name__ for model_class in (found if isinstance(found, (tuple, list)) else [found])
            }
    saved = [kind for kind, names in classes.items() if names.intersection(config.architectures or ())]
    is_decoder = getattr(config, "is_decoder", False)
    usual = [cls for cls in classes if cls is not CLASSIFIER and not (cls is MASKED and is_decoder)]
    if getattr(config, "is_encoder_decoder", False):  # its decoder alone would pass for a causal model
        usual = [kind for kind in usual if kind in (SPEECH, SEQUENCES)]
    if not saved + usual:
        raise PlanError(
            f"A {config.model_type or type(config).__name__} model is no language or vision-language model, no image"
            " classifier and no Whisper. Build it on the `meta` device, and use `estimate()`."
        )
    return (saved + usual)[0]
