"""Makes a step on CPU tensors take the paths, and so keep the tensors, that it would on an NVIDIA GPU."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.nn import functional

from jupyter_gpumem.planner.tracing.tracker import Tracker, map_tensors

_CPU = torch.device("cpu")
_HALF = (torch.float16, torch.bfloat16)
_MASK_ALIGNMENT = 8
_FUSES_GROUPS = torch.torch_version.TorchVersion(torch.__version__) >= "2.14"
# Autocast runs these in float32 on CUDA, and leaves them in half precision on a CPU.
_IN_FLOAT32 = {
    *("layer_norm", "group_norm", "rms_norm", "norm", "normalize", "cosine_similarity", "softplus", "logsumexp"),
    *("pow", "__pow__", "exp", "expm1", "log", "log2", "log10", "log1p", "reciprocal", "rsqrt", "cumsum", "cumprod"),
    *("softmax", "log_softmax", "sum", "prod", "interpolate"),
}


class Kernels(NamedTuple):
    """What differs between cards and versions of torch. Attention is either fused, or builds its table of scores."""

    has_bfloat16: bool  # flash attention came with the same cards
    workspace_bytes: int  # of cuBLAS, for each thread
    # Heads that share their keys. Before, only flash attention took them, which needs half precision.
    fuses_groups: bool = _FUSES_GROUPS


def _is_device(value: object, kind: str = "") -> bool:
    return isinstance(value, (str, torch.device)) and str(value).startswith(kind)


class AsCuda:
    def __init__(self, tracker: Tracker, kernels: Kernels) -> None:
        self.tracker, self.kernels = tracker, kernels

    def __call__(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = getattr(func, "__name__", "")
        if func is torch.Tensor.pin_memory:
            return args[0]
        if func is torch.Tensor.cuda:
            return self._move(args[0])
        if func is torch.Tensor.to and any(_is_device(value) for value in (*args[1:2], kwargs.get("device"))):
            args = (self._move(args[0]), *(_CPU if _is_device(value) else value for value in args[1:]))
        if kwargs.get("device") is not None and not _is_device(kwargs["device"], "meta"):
            kwargs = kwargs | {"device": _CPU}
        if func is functional.dropout:
            return _dropout(*args, **kwargs)
        if func is functional.scaled_dot_product_attention:
            return _attention(self.kernels, *args, **kwargs)
        if name in _IN_FLOAT32 and torch.is_autocast_enabled("cpu") and kwargs.get("dtype") is None:
            args = map_tensors(lambda tensor: tensor.float() if tensor.dtype in _HALF else tensor, args)
        return func(*args, **kwargs)

    def _move(self, tensor: torch.Tensor) -> torch.Tensor:
        """Data from outside the step is copied to the card. Weights, and what the step made, are counted there."""
        if torch._C._functorch.is_batchedtensor(tensor):  # inside `vmap`, which has no storage to ask for
            return tensor
        outside = self.tracker.block_of(tensor) is None and not tensor.requires_grad
        return tensor.clone() if outside and type(tensor) is torch.Tensor else tensor


# The parameters of `_dropout` and `_attention` are those of torch's functions, whose callers may pass them by position.
def _dropout(input: torch.Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> torch.Tensor:
    """CUDA's fused kernel keeps one byte for each element, where the CPU keeps a float."""
    if training and not inplace and 0 < p < 1:
        return torch.native_dropout(input, p, train=True)[0]
    return functional.dropout(input, p, training, inplace)


def _attention(
    kernels: Kernels,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    """The memory-efficient kernel where CUDA would take it. Flash attention keeps the same tensors."""
    mask = attn_mask
    if torch.is_autocast_enabled("cpu"):
        low = torch.get_autocast_dtype("cpu")
        query, key, value, mask = map_tensors(
            lambda tensor: tensor.to(low) if tensor.is_floating_point() else tensor, (query, key, value, mask)
        )
    has_dense_rows = all(tensor.stride(-1) == 1 for tensor in (query, key, value, mask) if tensor is not None)
    if mask is not None and mask.dtype is torch.bool:
        mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill_(~mask, -torch.inf)
    grouped = enable_gqa and query.shape[-3] != key.shape[-3]
    fused = has_dense_rows and _has_fused_kernel(kernels, query, value, grouped=grouped)
    with torch.autocast("cpu", enabled=False):
        if not fused:
            return _unfused_attention(query, key, value, mask, dropout_p, is_causal=is_causal, scale=scale)
        if mask is not None:
            mask = _with_aligned_rows(mask, key.shape[-2]).expand(*query.shape[:-1], key.shape[-2])
        if grouped and not _FUSES_GROUPS:  # this torch's operation cannot go back through shared keys
            key, value = (_for_each_head(tensor, query.shape[1]) for tensor in (key, value))
        training = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (query, key, value))
        efficient = torch.ops.aten._scaled_dot_product_efficient_attention
        return efficient(query, key, value, mask, training, dropout_p, is_causal, scale=scale)[0]  # type: ignore[no-any-return]


def _has_fused_kernel(kernels: Kernels, query: torch.Tensor, value: torch.Tensor, *, grouped: bool) -> bool:
    """`grouped` says that several heads share their keys."""
    if query.dim() != 4 or query.dtype is torch.float64:
        return False
    if any(tensor.shape[-1] * tensor.element_size() % 16 for tensor in (query, value)):
        return False
    if query.dtype is torch.bfloat16 and not kernels.has_bfloat16:
        return False
    has_flash_attention = query.dtype in _HALF and kernels.has_bfloat16
    return not grouped or kernels.fuses_groups or has_flash_attention


def _with_aligned_rows(mask: torch.Tensor, keys: int) -> torch.Tensor:
    if any(stride % _MASK_ALIGNMENT for stride in mask.stride()[:-1]):
        return functional.pad(mask, (0, _MASK_ALIGNMENT - mask.shape[-1] % _MASK_ALIGNMENT))[..., :keys]
    return mask


def _for_each_head(shared: torch.Tensor, heads: int) -> torch.Tensor:
    """Where values do not matter, a view keeps the same memory alive as a kernel that takes shared keys."""
    if isinstance(shared, FakeTensor):
        return shared[:, :1].expand(-1, heads, -1, -1)
    return shared.repeat_interleave(heads // shared.shape[1], 1)


def _unfused_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    dropout_p: float,
    *,
    is_causal: bool,
    scale: float | None,
) -> torch.Tensor:
    """torch's own fallback works in float32 too, but on CPU tensors it would take the CPU's dropout."""
    dtype, root = query.dtype, (query.shape[-1] ** -0.5 if scale is None else scale) ** 0.5
    wide = [tensor.float() if dtype in _HALF else tensor for tensor in (query, key, value)]
    scaled, keys, values = wide[0] * root, wide[1], wide[2]
    if is_causal:
        mask = scaled.new_full((query.shape[-2], key.shape[-2]), -torch.inf).triu_(1)
    if query.dim() > 3 and (groups := query.shape[-3] // key.shape[-3]) > 1:
        keys, values = keys.repeat_interleave(groups, -3), values.repeat_interleave(groups, -3)
    scores = scaled @ (keys.transpose(-2, -1) * root)
    if mask is not None:
        scores += mask
    scores = _dropout(torch.ops.aten._safe_softmax(scores, -1), dropout_p)
    # The converted scores are dropped, but they count for the peak while the result is made.
    return (scores.to(dtype), (scores @ values).to(dtype))[1]


@contextmanager
def autocast_redirected() -> Iterator[None]:
    """Let `torch.autocast("cuda")` act on this thread's CPU tensors. Without a GPU it would turn itself off."""
    original, thread = torch.autocast.__init__, threading.get_ident()

    def redirected(self: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
        if device_type == "cuda" and threading.get_ident() == thread:
            device_type, dtype = "cpu", dtype or torch.float16
        original(self, device_type, dtype, *args, **kwargs)

    torch.autocast.__init__ = redirected  # type: ignore[method-assign]
    try:
        yield
    finally:
        torch.autocast.__init__ = original  # type: ignore[method-assign]
