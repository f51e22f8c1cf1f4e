"""Descriptions of the values that code mentions. They hold sizes and settings, and none of the data."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field

from jupyter_gpumem.model.report import RAM

Shape = tuple[int, ...]

HUB_NAME = r"(?a:\w[\w.-]{0,95}(?:/\w[\w.-]{0,95})?)"  # of a model on the Hugging Face hub


@dataclass(frozen=True, slots=True)
class Array:
    """A tensor, an array, a sparse matrix or a data frame."""

    shape: Shape
    dtype: str  # as NumPy spells it
    item_bytes: int
    _: KW_ONLY
    device: str = RAM
    library: str = "numpy"
    has_graph: bool = False
    is_sparse: bool = False

    @property
    def bytes(self) -> int:
        """As a dense array."""
        return math.prod(self.shape) * self.item_bytes

    @property
    def is_frame(self) -> bool:
        """Then `dtype` says nothing, since each column has its own."""
        return self.library in ("pandas", "polars")

    @property
    def is_floating(self) -> bool:
        return "float" in self.dtype


@dataclass(frozen=True, slots=True)
class Weight:
    """The largest tensor of a model."""

    layer: str  # the path to its layer, such as `.head[0]`
    kind: str  # the name of that layer's class
    shape: Shape
    bytes: int


@dataclass(frozen=True, slots=True)
class Transformer:
    """What a transformer's config says of its size."""

    layers: int
    hidden: int
    heads: int
    _: KW_ONLY
    key_heads: int
    head_size: int
    intermediate: int  # the width of its feed-forward layers
    vocabulary: int = 0
    experts: int = 1
    is_gated: bool = False  # a feed-forward block has three matrices
    is_tied: bool = True  # the output layer shares the embedding's weights
    is_eager: bool = False  # attention builds the whole table of scores
    window: int | None = None  # the most tokens that every layer caches
    has_encoder: bool = False  # it has a second stack of layers, which the decoder attends to

    @property
    def depth(self) -> int:
        """All its layers. A decoder that attends to an encoder has attention twice."""
        return self.layers * 5 // 2 if self.has_encoder else self.layers


@dataclass(frozen=True, slots=True)
class Layer:
    """How a torch module is put together, which says what it does with the rows of a batch."""

    kind: str  # the name of its class, or of the nearest library class that the user's class extends
    module: str  # where that class is defined
    _: KW_ONLY
    users_class: str | None = None
    parts: Mapping[str, Layer] = field(default_factory=dict)  # of a library's model, one of each sort
    settings: Mapping[str, int | bool | None] = field(default_factory=dict)  # such as `training` and `batch_first`
    shapes: Mapping[str, Shape] = field(default_factory=dict)  # of the tensors and numbers in a user's layer
    is_random: bool = False  # it drops out at random, in its present mode
    is_summed: bool = False  # a loss that adds the samples up, and does not average them
    is_altered: bool = False  # it has hooks, or its `forward` is not the one that the latest source shows

    @property
    def name(self) -> str:
        return self.users_class or self.kind

    def walk(self) -> Iterator[Layer]:
        yield self
        for part in self.parts.values():
            yield from part.walk()


@dataclass(frozen=True, slots=True)
class Adapter:
    rank: int = 0  # 0 if it is no LoRA adapter
    targets: tuple[str, ...] = ()  # the last part of its layers' names


@dataclass(frozen=True, slots=True)
class Model:
    """A model or one layer."""

    kind: str  # the name of its class
    _: KW_ONLY
    parameters: int = 0
    bytes: int = 0  # of its weights, wherever they are or are to be
    dtype: str = "float32"  # that most of them have
    on: Mapping[str, int] = field(default_factory=dict)  # bytes by device
    trainable_bytes: int = 0
    largest: Weight | None = None
    matrix_sides: int = 0  # the rows and columns of all its linear layers, which LoRA has for each unit of rank
    out_features: int | None = None  # of its last linear layer
    recurrent_width: int = 0  # the hidden sizes of all recurrent layers and directions
    depth: int = 0  # its linear layers and convolutions
    spatial_axes: int = 0  # that its first convolution slides along: 1 for sound, 2 for images, 3 for volumes
    library: str = "torch"
    is_training: bool | None = None  # its mode
    is_time_first: bool = False  # a layer takes [time, batch, features]
    is_checkpointed: bool = False
    adapter: Adapter | None = None
    transformer: Transformer | None = None
    hub_name: str = ""  # that it was loaded by
    loaded_dtype: str = ""  # that it was loaded in, which quantized weights do not show
    loaded_bits: int = 0  # to which it was quantized on loading
    layer: Layer | None = None
    can_fuse_attention: bool = False  # `sdpa` computes the same for it as eager attention
    can_checkpoint: bool = False  # it has a switch for activation checkpointing
    takes_label_count: bool = False  # its loss is divided by the number of labels that a trainer passes in

    @property
    def convolves(self) -> bool:
        return self.spatial_axes > 0

    @property
    def device(self) -> str:
        """Where most of its weights are."""
        return max(self.on, key=self.on.__getitem__, default=RAM)


@dataclass(frozen=True, slots=True)
class Optimizer:
    kind: str  # the name of its class
    weight_bytes: int
    _: KW_ONLY
    has_momentum: bool = False
    is_amsgrad: bool = False
    is_foreach: bool = False  # its step works on all weights at once, and so needs a temporary as large as they are
    is_fused: bool = False
    is_8_bit: bool = False


@dataclass(frozen=True, slots=True)
class Lengths:
    """Of the samples of a data set."""

    median: int
    longest: int


@dataclass(frozen=True, slots=True)
class Loader:
    batch: int | None
    lengths: Lengths | None = None
    samples: int | None = None


@dataclass(frozen=True, slots=True)
class Trainer:
    """A library's object that runs the loops."""

    library: str
    _: KW_ONLY
    model: Model | None = None
    optimizer: Optimizer | None = None
    batch: int | None = None
    accumulation: int = 1
    lengths: Lengths | None = None
    mixed: str = ""  # the type of its mixed precision
    gathers: bool = False  # an evaluation keeps each batch's whole output for its metrics
    samples: int | None = None  # in the data set that it trains on
    own_loss: str | None = None  # the name of what computes the loss, where that is not the model
    counts_labels: bool = False  # it leaves the averaging over accumulated batches to the loss
    is_manual: bool = False  # the user's code steps the optimizer, so the trainer cannot accumulate
    arguments: str = ""  # the name of the class of its settings, such as `SFTConfig`
    sizes: Mapping[str, int] = field(default_factory=dict)  # some of those settings, by their keywords
    is_evaluating: bool = False


Described = Array | Model | Optimizer | Loader | Trainer | int
Variables = Mapping[str, Described]  # by path, as `ast.unparse` writes it
