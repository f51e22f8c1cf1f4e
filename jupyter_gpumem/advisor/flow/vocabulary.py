"""What the analysis knows about the names of torch, NumPy and Python. None of them is a name that a user chooses."""

from __future__ import annotations

from jupyter_gpumem.advisor.source.syntax import words

BACKWARD_METHODS = words("backward manual_backward gradient")
BACKWARD_FUNCTIONS = words("torch.autograd.backward torch.autograd.grad")
NO_GRAD = words("no_grad inference_mode")
# These read or set the grad mode, or ask something of a tensor's graph.
GRAD_MODE = words("enable_grad is_grad_enabled is_inference_mode_enabled set_grad_enabled")
GRAPH_ATTRIBUTES = words("grad_fn is_leaf register_hook requires_grad retain_grad")
DIFFERENTIATING = ("torch.autograd.functional.", "torch.autograd.gradcheck", "torch.func.grad", "torch.func.hessian")
DIFFERENTIATING_TOO = words("jacfwd jacrev jvp vjp")

# Their result has no gradient, whatever went in.
CUT_ATTRIBUTES = words("data device dtype grad indices is_cuda ndim requires_grad shape")
CUT_METHODS = words("""
    all any argmax argmin argsort bool byte count_nonzero detach dim empty_like eq equal format full_like ge gt int
    isfinite isinf isnan item keys le long lt multinomial ne new_empty new_full new_ones new_zeros nonzero numel numpy
    ones_like rand_like randn_like size state_dict tensor tolist zeros_like
""")
CUT_BUILTINS = words("bool float format hasattr id int isinstance len print range repr round str type")
CUT_PACKAGES = words("math numpy random scipy sklearn time")
READS_OUT = words("argmax float item numpy tolist")  # as code does that only wants the answer

# Their result may share the memory of what they are given.
TAKES_PART = words("chunk diagonal head narrow select split tail unbind")
SHARES = TAKES_PART | words("""
    T as_tensor asarray contiguous cpu data detach expand flatten float from_numpy grad numpy permute ravel reshape
    squeeze t to to_numpy transpose unsqueeze values view
""")
# On any object, these are taken to be a tensor's or a container's.
PLAIN_METHODS = SHARES | CUT_METHODS | words("abs clone copy cuda double get half items max mean min sum type")

# Calling these gives back the model itself.
SAME_MODEL = words("apply bfloat16 cpu cuda double eval float half requires_grad_ to train type")
WRAPS_MODEL = words("compile DataParallel DistributedDataParallel")
READS_MODEL = words("""
    buffers children generate get_submodule modules named_buffers named_children named_modules num_parameters predict
    state_dict
""")
CHANGES_MODEL = words("add_module load_state_dict log log_dict register_buffer save_hyperparameters save_pretrained")
OF_A_MODEL = words("eval named_parameters parameters")  # what has one of these methods is a model
WEIGHTS = words("bias named_parameters parameters weight")
MAKES_LEAF = words("Parameter Variable requires_grad_")

# A function of one of these is a method of its first argument.
CLASSES = words("builtins.dict builtins.list numpy.ndarray torch.Tensor torch.nn.Module")
CONTAINERS = words("OrderedDict SimpleNamespace defaultdict deque dict list set")
ADDS_ITEM = words("add append appendleft insert put put_nowait")
ADDS_ITEMS = words("extend extendleft update")
PUSHES_ITEM = words("bisect.insort bisect.insort_left bisect.insort_right heapq.heappush")  # container, then item
TAKES_ITEM = words("get pop popleft setdefault")
REMOVES = words("clear get_nowait pop popitem popleft read readline")
INDEXERS = words("at iat iloc loc")  # a store through one of these goes into its owner
CACHES = words("cache lru_cache")
SAME_ITEMS = words("iter reversed sorted tqdm")
USED_UP = words("chain cycle enumerate filter islice iter map open reversed zip")  # by going through them
MAPS = words("apply applymap map progress_apply")
RUNS_TEXT = words("__import__ eval exec getattr globals locals vars")

# A function under one of these still does what its body says.
PLAIN_DECORATORS = (
    NO_GRAD
    | CACHES
    | words("""
    abstractmethod autocast cached_property classmethod compile contextmanager custom_bwd custom_fwd enable_grad
    function once_differentiable override property script setter staticmethod wraps
""")
)
# Each makes a random generator with a state of its own.
GENERATORS = words("""
    numpy.random.Generator numpy.random.RandomState numpy.random.default_rng random.Random
    tensorflow.random.Generator.from_seed torch.Generator torch.quasirandom.SobolEngine
""")
# These look at a generator, or at what has one, and draw nothing.
DRAWS_NOTHING = words("get_state getstate id initial_seed isinstance len print repr str type")
SHOWING = words("IPython matplotlib seaborn tqdm")
# What these do outlasts the cell: they write files, or keep a state of their own.
OUTSIDE = words("csv h5py logging mlflow os pathlib pickle requests shutil tempfile torchmetrics wandb")
# Nothing in these packages takes gradients, or runs code on another thread.
NEVER_TRAINS = (
    OUTSIDE
    | SHOWING
    | words("""
    PIL albumentations bisect builtins collections contextlib copy cv2 dataclasses datasets datetime einops functools gc
    glob heapq io itertools json jupyter_gpumem keras librosa math numpy operator pandas polars psutil queue random re
    scipy sklearn statistics string sys tensorflow time timm tokenizers torch torchaudio torchvision transformers types
    typing warnings
""")
)
TRAINING_PARTS = ("torch.multiprocessing", "transformers.Trainer", "transformers.Seq2SeqTrainer")
# A library that calls one of these trains on what it returns.
TRAINED_ON = words("__call__ call closure compute_loss forward train_step training_step")


def never_trains(dotted: str) -> bool:
    return dotted.partition(".")[0] in NEVER_TRAINS and not dotted.startswith(TRAINING_PARTS)


def makes_layer(dotted: str) -> bool:
    """Such as `torch.nn.Linear`, and not `torch.nn.functional.linear`."""
    name = dotted.rpartition(".")[2]
    return dotted.startswith("torch.nn.") and name[:1].isupper() and not name.startswith("Parameter")


def registers_hook(name: str) -> bool:
    return name.startswith("register_") and name.endswith("hook")
