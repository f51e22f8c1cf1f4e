"""What the analysis knows about the names of torch, NumPy and Python. None of them is a name that a user chooses."""

from __future__ import annotations


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


BACKWARD_METHODS = _words("backward manual_backward gradient")
BACKWARD_FUNCTIONS = _words("torch.autograd.backward torch.autograd.grad")
NO_GRAD = _words("no_grad inference_mode")
# These read or set the grad mode, or ask something of a tensor's graph.
GRAD_MODE = _words("enable_grad is_grad_enabled is_inference_mode_enabled set_grad_enabled")
GRAPH_ATTRIBUTES = _words("grad_fn is_leaf register_hook requires_grad retain_grad")
DIFFERENTIATING = ("torch.autograd.functional.", "torch.autograd.gradcheck", "torch.func.grad", "torch.func.hessian")
DIFFERENTIATING_TOO = _words("jacfwd jacrev jvp vjp")

# Their result has no gradient, whatever went in.
CUT_ATTRIBUTES = _words("data device dtype grad indices is_cuda ndim requires_grad shape")
CUT_METHODS = _words("""
    all any argmax argmin argsort bool byte count_nonzero detach dim empty_like eq equal format full_like ge gt int
    isfinite isinf isnan item keys le long lt multinomial ne new_empty new_full new_ones new_zeros nonzero numel numpy
    ones_like rand_like randn_like size state_dict tensor tolist zeros_like
""")
CUT_BUILTINS = _words("bool float format hasattr id int isinstance len print range repr round str type")
CUT_PACKAGES = _words("math numpy random scipy sklearn time")
READS_OUT = _words("argmax float item numpy tolist")  # as code does that only wants the answer

# Their result may share the memory of what they are given.
TAKES_PART = _words("chunk diagonal head narrow select split tail unbind")
SHARES = TAKES_PART | _words("""
    T as_tensor asarray contiguous cpu data detach expand flatten float from_numpy grad numpy permute ravel reshape
    squeeze t to to_numpy transpose unsqueeze values view
""")
# On any object, these are taken to be a tensor's or a container's.
PLAIN_METHODS = SHARES | CUT_METHODS | _words("abs clone copy cuda double get half items max mean min sum type")

# Calling these gives back the model itself.
SAME_MODEL = _words("apply bfloat16 cpu cuda double eval float half requires_grad_ to train type")
WRAPS_MODEL = _words("compile DataParallel DistributedDataParallel")
READS_MODEL = _words("""
    buffers children generate get_submodule modules named_buffers named_children named_modules num_parameters predict
    state_dict
""")
CHANGES_MODEL = _words("add_module load_state_dict log log_dict register_buffer save_hyperparameters save_pretrained")
OF_A_MODEL = _words("eval named_parameters parameters")  # what has one of these methods is a model
WEIGHTS = _words("bias named_parameters parameters weight")
MAKES_LEAF = _words("Parameter Variable requires_grad_")
STEPS = _words("apply_gradients fit minimize step")

# A function of one of these is a method of its first argument.
CLASSES = _words("builtins.dict builtins.list numpy.ndarray torch.Tensor torch.nn.Module")
CONTAINERS = _words("OrderedDict SimpleNamespace defaultdict deque dict list set")
ADDS_ITEM = _words("add append appendleft insert put put_nowait")
ADDS_ITEMS = _words("extend extendleft update")
PUSHES_ITEM = _words("bisect.insort bisect.insort_left bisect.insort_right heapq.heappush")  # container, then item
TAKES_ITEM = _words("get pop popleft setdefault")
REMOVES = _words("clear get_nowait pop popitem popleft read readline")
INDEXERS = _words("at iat iloc loc")  # a store through one of these goes into its owner
CACHES = _words("cache lru_cache")
SAME_ITEMS = _words("iter reversed sorted tqdm")
USED_UP = _words("chain cycle enumerate filter islice iter map open reversed zip")  # by going through them
MAPS = _words("apply applymap map progress_apply")
RUNS_TEXT = _words("__import__ eval exec getattr globals locals vars")

# A function under one of these still does what its body says.
PLAIN_DECORATORS = (
    NO_GRAD
    | CACHES
    | _words("""
    abstractmethod autocast cached_property classmethod compile contextmanager custom_bwd custom_fwd enable_grad
    function once_differentiable override property script setter staticmethod wraps
""")
)
DRAWS = _words("""
    bernoulli dropout gumbel_softmax manual_seed multinomial normal rand rand_like randint randint_like randn randn_like
    randperm rsample sample
""")
SHOWING = _words("IPython matplotlib seaborn tqdm")
# What these do outlasts the cell: they write files, or keep a state of their own.
OUTSIDE = _words("csv h5py logging mlflow os pathlib pickle requests shutil tempfile torchmetrics wandb")
WRITES_FILES = _words("dump imsave imwrite open save savefig savez to_csv to_parquet write")
# Nothing in these packages takes gradients, or runs code on another thread.
NEVER_TRAINS = (
    OUTSIDE
    | SHOWING
    | _words("""
    PIL albumentations bisect builtins collections contextlib copy cv2 dataclasses datasets datetime einops functools gc
    glob heapq io itertools json jupyter_gpumem keras librosa math numpy operator pandas polars psutil queue random re
    scipy sklearn statistics string sys tensorflow time timm tokenizers torch torchaudio torchvision transformers types
    typing warnings
""")
)
TRAINING_PARTS = ("torch.multiprocessing", "transformers.Trainer", "transformers.Seq2SeqTrainer")
# A library that calls one of these trains on what it returns.
TRAINED_ON = _words("__call__ call closure compute_loss forward train_step training_step")

HARMLESS_MAGICS = _words("""
    autoreload config gpumem history html javascript latex load_ext markdown matplotlib pinfo reload_ext tensorboard
    unload_ext who who_ls whos xmode
""")
SHELL_MAGICS = _words("bash cd conda env ls mkdir pip pwd script sh system writefile")


def never_trains(dotted: str) -> bool:
    return dotted.partition(".")[0] in NEVER_TRAINS and not dotted.startswith(TRAINING_PARTS)


def makes_layer(dotted: str) -> bool:
    """Such as `torch.nn.Linear`, and not `torch.nn.functional.linear`."""
    name = dotted.rpartition(".")[2]
    return dotted.startswith("torch.nn.") and name[:1].isupper() and not name.startswith("Parameter")
