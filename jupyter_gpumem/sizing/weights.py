"""What a model takes before it has seen any input: weights, gradients and the optimizer's state."""

from __future__ import annotations

from dataclasses import dataclass

from jupyter_gpumem.model.facts.jobs import Loading
from jupyter_gpumem.model.facts.values import Model, Optimizer, Transformer
from jupyter_gpumem.sizing.shapes import ITEM_BYTES

LORA_RANK = 16
# Bytes for each weight in bitsandbytes' formats, with their scales and with the embeddings left in 16 bits.
QUANTIZED_BYTES = {8: 1.1, 4: 0.65}

# Copies of the weights that an optimizer keeps, by a part of its name. Any other is taken to keep one.
_STATE_COPIES = {"8bit": 0.5, "adafactor": 0, "adam": 2, "lamb": 2, "adadelta": 2, "sgd": 0}


@dataclass(frozen=True)
class Standing:
    """The bytes that stay from step to step."""

    weights: int
    gradients: int = 0
    state: int = 0
    update: int = 0  # temporaries of the optimizer's step, when the activations are gone

    @property
    def bytes(self) -> int:
        return self.weights + self.gradients + self.state

    @property
    def peak_bytes(self) -> int:
        return self.bytes + self.update


def state_copies(optimizer: Optimizer) -> float:
    name = optimizer.kind.lower()
    copies = next((count for part, count in _STATE_COPIES.items() if part in name), 1)
    if optimizer.has_momentum:
        copies += 1
    if optimizer.is_amsgrad:
        copies += 1
    return copies


def for_training(model: Model, optimizer: Optimizer | None) -> Standing:
    if optimizer is None:
        return Standing(model.bytes, model.trainable_bytes)
    return Standing(
        weights=model.bytes,
        gradients=max(optimizer.weight_bytes, model.trainable_bytes),
        state=round(state_copies(optimizer) * optimizer.weight_bytes),
        update=_update_bytes(model, optimizer),
    )


def _update_bytes(model: Model, optimizer: Optimizer) -> int:
    if "adafactor" in optimizer.kind.lower():
        largest_bytes = model.largest.bytes if model.largest else 0
        return 3 * min(optimizer.weight_bytes, largest_bytes)
    momentum_copies = 1 if optimizer.has_momentum else 0
    has_other_state = state_copies(optimizer) > momentum_copies
    return optimizer.weight_bytes if optimizer.is_foreach and has_other_state else 0


def with_lora(model: Model, weight_bytes: int) -> Standing:
    """An adapter in float32 on every linear layer, trained with AdamW."""
    adapter = 4 * LORA_RANK * model.matrix_sides
    return Standing(weights=weight_bytes + adapter, gradients=adapter, state=2 * adapter, update=adapter)


def bytes_to_load(job: Loading) -> int:
    """0 for a model that does not exist yet, and has no config."""
    if job.model is not None:
        return job.model.bytes
    return parameters_of(job.transformer) * ITEM_BYTES.get(job.dtype, 4) if job.transformer else 0


def parameters_of(config: Transformer) -> int:
    """For a model that could not be built. Biases and norms are left out."""
    attention = 2 * config.hidden * config.head_size * (config.heads + config.key_heads)
    matrices = 3 if config.is_gated else 2
    feed_forward = matrices * config.hidden * config.intermediate * config.experts
    tables = 1 if config.is_tied else 2
    embeddings = tables * config.vocabulary * config.hidden
    return config.depth * (attention + feed_forward) + embeddings
