"""What the analysis knows about the names of torch, NumPy and Python."""

from __future__ import annotations


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


BACKWARD_METHODS = _words("backward manual_backward gradient")
BACKWARD_FUNCTIONS = _words("torch.autograd.backward torch.autograd.grad")
NO_GRAD = _words("no_grad inference_mode")

# Their result has no gradient, whatever went in.
CUT_ATTRIBUTES = _words("data device dtype grad indices is_cuda ndim requires_grad shape")
CUT_METHODS = _words("""
    all any argmax argmin argsort bool byte count_nonzero detach dim empty_like eq equal format full_like ge gt int
    isfinite isinf isnan item keys le long lt multinomial ne new_empty new_full new_ones new_zeros nonzero numel numpy
    ones_like rand_like randn_like size state_dict tensor tolist zeros_like
""")
CUT_BUILTINS = _words("bool float format hasattr id int isinstance len print range repr round str type")
CUT_PACKAGES = _words("math numpy random scipy sklearn time")

# Calling these gives back the model itself.
SAME_MODEL = _words("apply bfloat16 cpu cuda double eval float half requires_grad_ to train type")
WRAPS_MODEL = _words("compile DataParallel DistributedDataParallel")
NOT_A_FORWARD = _words("""
    add_module buffers children fit generate load_state_dict log log_dict modules named_buffers named_children
    named_modules predict register_buffer register_forward_hook register_forward_pre_hook register_full_backward_hook
    save_hyperparameters save_pretrained state_dict zero_grad
""")
WEIGHTS = _words("bias named_parameters parameters weight")
MAKES_LEAF = _words("Parameter Variable requires_grad_")
PREPROCESSORS = _words("augment collat process tok transform")  # parts of the names of callables that are no models
TRAINERS = _words("backprop learn minimize optim step train update")  # and of those that may call backward

CONTAINERS = _words("OrderedDict SimpleNamespace defaultdict deque dict list set")
ADDS_ITEM = _words("add append appendleft insert put put_nowait")
ADDS_ITEMS = _words("extend extendleft update")
PUSHES_ITEM = _words("bisect.insort bisect.insort_left bisect.insort_right heapq.heappush")  # container, then item
TAKES_ITEM = _words("get pop popleft setdefault")
INDEXERS = _words("at iat iloc loc")  # a store through one of these goes into its owner
CACHES = _words("cache lru_cache")
SAME_ITEMS = _words("iter reversed sorted tqdm")
MAPS = _words("apply applymap map progress_apply")

# Nothing in these packages calls backward on a tensor that it is given.
NEVER_TRAINS = _words("""
    IPython builtins collections copy einops functools itertools json math matplotlib numpy os pandas pickle scipy
    sklearn time torch torchvision tqdm
""")
# A library that calls one of these trains on what it returns.
TRAINED_ON = _words("__call__ call closure forward train_step training_step")
