"""What the layers and models of libraries do with the axis of the batch."""

from __future__ import annotations

import re

from jupyter_gpumem.advisor.rows import axes, operations
from jupyter_gpumem.advisor.rows.operations import Arguments
from jupyter_gpumem.advisor.rows.values import (
    Abstract,
    Constant,
    LoaderBatch,
    Mixes,
    Output,
    Tensor,
    Unlisted,
    as_tensor,
    has_rows,
    is_same_for_any_batch,
)
from jupyter_gpumem.advisor.source.syntax import words
from jupyter_gpumem.model.facts.values import Layer

_TORCH = "torch.nn.modules."
_ELEMENTWISE = words("""
    CELU ELU GELU Hardsigmoid Hardswish Hardtanh LeakyReLU LogSigmoid Mish PReLU RReLU ReLU ReLU6 SELU SiLU Sigmoid
    Softplus Softsign Tanh Tanhshrink
""")
_ON_LAST_AXIS = words("LayerNorm Linear RMSNorm")
_BY_SAMPLE = words("GroupNorm LocalResponseNorm PixelShuffle PixelUnshuffle Upsample")
_SPATIAL = re.compile(r"(Conv|ConvTranspose|InstanceNorm|\w*Pool|\w*Pad)(?P<sides>[123])d")
_RECURRENT = words("GRU LSTM RNN")
_ATTENTIONS = words("MultiheadAttention TransformerEncoder TransformerEncoderLayer")
_CLASS_LOSSES = words("CrossEntropyLoss NLLLoss")
_LOSSES = _CLASS_LOSSES | words("BCELoss BCEWithLogitsLoss HuberLoss L1Loss MSELoss SmoothL1Loss")
# Each module directly in these packages has models that give one tensor of scores or features for a batch of images.
_IMAGE_MODELS = re.compile(r"(torchvision|timm)\.models\.(?!_|feature_extraction)\w+")
_RECORD_MODELS = ("transformers.models.", "peft.")
# These mask at random even in eval mode, hash at random, or give each expert a share of the batch.
_UNSTEADY_MODELS = re.compile("MAE|Reformer|Switch")
_CLASSIFIERS = re.compile("For(Sequence|Image|Audio|Video)Classification|ForMultipleChoice")
_FIELD_AXES = {"pooler_output": 2, "start_logits": 2, "end_logits": 2, "last_hidden_state": 3}
_WITHIN_BATCH = re.compile(
    "Barlow|BatchAll|BatchHard|BatchSemiHard|CLIPModel|CoSENT|AnglE|GIST|InfoNCE|MultipleNegatives|NTXent|"
    "Siglip2?Model|SupCon|VICReg"
)


def batch_norm_in(layer: Layer) -> Layer | None:
    """A batch norm that takes its statistics from the batch: in training, or if it keeps none of its own."""
    for part in layer.walk():
        takes_statistics = part.settings.get("training") or part.settings.get("track_running_stats") is False
        if "BatchNorm" in part.kind and "track_running_stats" in part.settings and takes_statistics:
            return part
    return None


def compares_samples(name: str) -> bool:
    """Whether a library's model or loss of that name is known to set a batch's samples against each other."""
    return _WITHIN_BATCH.search(name) is not None


def is_sequence(layer: Layer) -> bool:
    return layer.module.startswith(_TORCH) and layer.kind == "Sequential"


def field_of(output: Output, key: object) -> Tensor:
    if key == "logits" or (key == 0 and not output.has_loss):
        return Tensor(output.logit_axes, 0)
    if not isinstance(key, str) or key not in _FIELD_AXES:
        raise Unlisted
    return Tensor(_FIELD_AXES[key], 0)


def call_layer(layer: Layer, arguments: Arguments) -> Abstract:
    if compares_samples(layer.kind):
        raise Mixes(f"calls `{layer.kind}`, which {axes.COMPARES_SAMPLES}")
    if batch_norm_in(layer):
        raise Mixes("runs batch norm, which takes its statistics from the batch")
    if any(inner.users_class or inner.is_altered for part in layer.parts.values() for inner in part.walk()):
        raise Unlisted
    if layer.module.startswith(_TORCH):
        return _torch_layer(layer, arguments)
    if _IMAGE_MODELS.fullmatch(layer.module) and len(arguments.given) == 1:
        axes.by_sample(arguments.first, least_axes=4)
        return Tensor(2, 0)
    if layer.module.startswith(_RECORD_MODELS):
        require_only_rows(layer, arguments)
        is_classifier = any(_CLASSIFIERS.search(part.kind) for part in layer.walk())
        may_have_labels = "labels" in arguments.named or "**" in arguments.named
        return Output(has_loss=may_have_labels, logit_axes=2 if is_classifier else 3)
    raise Unlisted


def require_only_rows(layer: Layer, arguments: Arguments) -> None:
    """For a model of transformers, whose inputs all have their rows first."""
    if any(_UNSTEADY_MODELS.search(part.kind) for part in layer.walk()):
        raise Unlisted
    for value in (*arguments.given, *arguments.named.values()):
        is_rows = isinstance(value, LoaderBatch) or (has_rows(value) and value.batch_axis == 0)
        if not is_rows and not is_same_for_any_batch(value):
            raise Unlisted


def _torch_layer(layer: Layer, arguments: Arguments) -> Abstract:
    kind, tensor = layer.kind, arguments.first
    if layer.settings.get("return_indices") or (layer.settings.get("inplace") and tensor.is_input):
        raise Unlisted
    if kind == "Identity" or "Dropout" in kind:
        return tensor
    if kind in _ELEMENTWISE or "BatchNorm" in kind:
        return Tensor(tensor.axes, tensor.batch_axis)
    if kind in _ON_LAST_AXIS:
        return axes.along(tensor, Constant(-1))
    if kind in ("Softmax", "LogSoftmax", "GLU"):
        return _softmax(layer, tensor)
    if least_axes := _axes_by_sample(layer):
        return axes.by_sample(tensor, least_axes)
    if kind == "Flatten":
        return axes.flattened(tensor, Constant(layer.settings["start_dim"]), Constant(layer.settings["end_dim"]))
    if kind == "Embedding" and not layer.settings.get("scale_grad_by_freq"):
        return Tensor(tensor.axes + 1, tensor.batch_axis)
    if kind in _RECURRENT:
        return _recurrent(layer, arguments)
    if kind in _ATTENTIONS:
        return _attention(layer, arguments)
    if kind in _LOSSES:
        return _loss(layer, arguments)
    raise Unlisted


def _softmax(layer: Layer, tensor: Tensor) -> Abstract:
    named = {"dim": Constant(layer.settings["dim"])} if "dim" in layer.settings else {}
    return operations.apply("softmax", Arguments([tensor], named))


def _axes_by_sample(layer: Layer) -> int | None:
    """For a layer that takes the first axis for the batch, the fewest axes with which it does."""
    if layer.kind in _BY_SAMPLE:
        return 2
    if (spatial := _SPATIAL.fullmatch(layer.kind)) and not layer.settings.get("track_running_stats"):
        return int(spatial["sides"]) + 2
    return None


def _loss(layer: Layer, arguments: Arguments) -> Abstract:
    if layer.settings.get("is_weighted"):
        raise Unlisted
    if layer.is_summed:
        reduction = "sum"
    elif layer.settings.get("reduces"):
        reduction = "mean"
    else:
        reduction = "none"
    targets = as_tensor(arguments.get(1, "target"))
    return axes.loss(arguments.first, targets, reduction, is_by_class=layer.kind in _CLASS_LOSSES)


def _sequences(layer: Layer, tensor: Tensor) -> Tensor:
    """A layer that is given its batch on the axis of time carries one sample's state into the next."""
    if tensor.axes != 3 or tensor.batch_axis is None:
        raise Unlisted
    is_batch_first = any(part.settings.get("batch_first") for part in layer.walk())
    if tensor.batch_axis != (0 if is_batch_first else 1):
        raise Mixes(f"gives `{layer.kind}` the batch on the axis that it takes for time")
    return Tensor(3, tensor.batch_axis)


def _recurrent(layer: Layer, arguments: Arguments) -> Abstract:
    outputs, state = _sequences(layer, arguments.first), Tensor(3, 1)
    states = (state, state) if layer.kind == "LSTM" else state
    if arguments.get(1, "hx", default=Constant(None)) not in (Constant(None), states):
        raise Unlisted
    return outputs, states


def _attention(layer: Layer, arguments: Arguments) -> Abstract:
    count = 3 if layer.kind == "MultiheadAttention" else 1
    results = [_sequences(layer, as_tensor(argument)) for argument in arguments.given[:count]]
    options = [value for name, value in arguments.named.items() if not name.endswith("key_padding_mask")]
    if len(results) != count or not is_same_for_any_batch([*arguments.given[count:], *options]):
        raise Unlisted
    return (results[0], Tensor(3, 0)) if layer.kind == "MultiheadAttention" else results[0]
