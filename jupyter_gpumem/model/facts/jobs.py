"""What the frames of a failure say beyond the user's lines."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass, field
from typing import Literal

from jupyter_gpumem.model.facts.operands import Operands
from jupyter_gpumem.model.facts.tasks import Task
from jupyter_gpumem.model.facts.values import Array, Model, Trainer, Transformer, Variables

Phase = Literal["loading", "forward", "backward", "optimizer"]


@dataclass(frozen=True, slots=True)
class Loading:
    """A model is being built, loaded or moved."""

    kind: str  # the name of its class
    model: Model | None = None  # None while only a part of it exists
    transformer: Transformer | None = None
    dtype: str = "float32"
    hub_name: str = ""


@dataclass(frozen=True, slots=True)
class Training:
    trainer: Trainer
    inputs: tuple[Array, ...] = ()


@dataclass(frozen=True, slots=True)
class Evaluation:
    """A trainer's loop that has gathered the outputs of some batches."""

    trainer: Trainer
    gathered: Array
    rows: int | None = None  # of the whole data set


@dataclass(frozen=True, slots=True)
class Generation:
    model: Model
    prompts: int
    rows: int  # one for each beam or returned sequence of each prompt
    _: KW_ONLY
    prompt_tokens: int  # for a model with an encoder, those of its input
    tokens: int  # so far, the prompt included
    most_tokens: int  # 0 if that is not known
    is_by_hand: bool = False  # the loop is the user's, and not `generate`
    can_offload: bool = False  # the installed version can keep the cache in RAM, and this call does not
    is_sampling: bool = False
    beams: int = 1
    answers: int = 1  # that it returns for each prompt
    new_tokens: int = 0  # the most that it may add
    max_length: int = 0  # as `generate` counts it, which is without an encoder's input
    fewest_new_tokens: int = 0


Job = Loading | Training | Evaluation | Generation


@dataclass(frozen=True, slots=True)
class Call:
    """A model's or a layer's call that was under way."""

    model: Model
    inputs: tuple[Array, ...]  # the main one first
    listed: int = 0  # the length of the list in which the main one came, among others of its kind
    padding_share: float | None = None  # of the main one, if it has ids that can be read
    is_one_sample: bool = False  # the input lacks its first axis, since the run does not show the batch


@dataclass(frozen=True, slots=True, kw_only=True)
class Facts:
    """After a failure it has all fields. After a high peak it has only `notebook`, and during a cell `outermost`."""

    notebook: Variables = field(default_factory=dict)  # what the cell mentions
    frames: tuple[Variables, ...] = ()  # what the code of each frame of `Snapshot.stack` mentions
    span: tuple[int, int, int, int] | None = None  # of the user's expression that failed, as `ast` counts
    functions: tuple[str, ...] = ()  # of libraries, that were running below the user's last line
    operands: Operands = field(default_factory=Operands)  # of the call that failed
    phase: Phase | None = None
    outermost: Call | None = None
    innermost: Call | None = None
    builds_graph: bool = False  # a tensor inside the failed call has one; False shows nothing
    half_type: str = ""  # of one of them that has 16 bits, as under autocast
    is_checkpointed: bool = False  # it ran under activation checkpointing
    job: Job | None = None
    tasks: tuple[Task, ...] = ()  # the calls of other libraries that were under way
    trainer: Trainer | None = None  # transformers', if its loop was running, whatever the job in that loop
    installed: frozenset[str] = frozenset()  # of the libraries that a fix may import
    has_old_torchao: bool = False  # beside which PEFT raises
    dtype_keyword: str = "dtype"  # as the installed transformers spells it
    checkpointing_keyword: str = "gradient_checkpointing"
    has_bfloat16: bool = False  # the device computes in it natively
