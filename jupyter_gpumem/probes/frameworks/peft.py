"""Reads PEFT's wrappers."""

from __future__ import annotations

from dataclasses import replace

from jupyter_gpumem.model.facts.values import Model
from jupyter_gpumem.probes.scan.reader import Describer, Reader


class PeftReader(Reader):
    def amend(self, model: Model, value: object, describer: Describer) -> Model:
        """A wrapper is described as the model inside it, which also has the adapter's weights."""
        if describer.is_a(value, "peft", "PeftModel"):
            tuner = describer.get(value, "base_model")
            inner = describer.model(
                describer.get(tuner, "model") if describer.is_a(tuner, "peft", "BaseTuner") else tuner
            )
            return replace(inner or model, has_adapter=True)
        return replace(model, has_adapter=True) if describer.get(value, "peft_config") is not None else model


READER = PeftReader
