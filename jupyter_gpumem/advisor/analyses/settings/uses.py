"""The ways in which an expression can use a number as the size of a batch."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum

from jupyter_gpumem.advisor.analyses.settings.numbers import Numbers
from jupyter_gpumem.advisor.analyses.settings.operands import bounds_of
from jupyter_gpumem.advisor.analyses.settings.trails import Link, NumberTrail, Site, field_read, path_of
from jupyter_gpumem.advisor.source.syntax import PATHS, argument, is_call_of, keyword, last_name, words
from jupyter_gpumem.model.facts.operands import LibraryCall

# Parameters of libraries. The second kind says how many results to make.
_SAYS_BATCH = re.compile(r"(?i)batch_?s(izes?|z)|(^|_)bsz?($|_)|^(\w+_per_|train_?|mini_?|micro_?|n_)?batch$")
_SAYS_COUNT = re.compile(r"^(n|num)(_(images|videos|waveforms|samples|return_sequences)(_per_prompt)?)?$")
# Where libraries take the size by position. No frame of these calls is left to ask when the step fails.
_POSITIONS = {"batch": 0, "padded_batch": 0, "DataLoader": 1, "BatchSampler": 1, "batched": 1, "chunked": 1}
# Keras's and fastai's readers of data, with the keyword and the default of each.
_DEFAULTS = (
    (re.compile(r"_dataset_from_directory$|^flow(_from_\w+)?$"), "batch_size", 32),
    (re.compile(r"DataLoaders\.from_\w+$|^dataloaders$"), "bs", 64),
)
_SHAPE_POSITIONS = (
    dict.fromkeys(words("empty expand full new_ones new_zeros ones rand randn repeat standard_normal zeros"), 0)
    | dict.fromkeys(words("reshape view"), 0)
    | dict.fromkeys(words("choice multinomial"), 1)
    | dict.fromkeys(words("integers normal randint uniform"), 2)
)


class UseKind(IntEnum):
    """The surest first."""

    ARGUMENT = 0  # `DataLoader(data, batch_size=64)`
    STRIDE = 1  # `X[i : i + 64]`, where `i` goes up by 64
    DEFAULT = 2  # `model.predict(X)`
    COUNT = 3  # `pipe(prompt, num_images_per_prompt=64)`
    DRAW = 4  # `torch.randint(n, (64,))`, anew for each step
    NAME = 5  # `if len(rows) == batch_size`, in code that makes the batches


@dataclass(frozen=True, eq=False)
class SizeUse:
    kind: UseKind
    site: Site  # the call, the slice or the name
    trails: list[NumberTrail]
    numbers: Numbers
    keyword: str = ""


def says_batch(name: str) -> bool:
    return _SAYS_BATCH.search(name) is not None


def argument_uses(numbers: Numbers, call: Site, frame: LibraryCall | None = None) -> Iterator[SizeUse]:
    """The uses in a call of a library. `frame` is that of the call, if it was under way."""
    node = call.node
    assert isinstance(node, ast.Call)
    by_position = dict(zip(frame.parameters, node.args, strict=False)) if frame else {}
    if size := _size_by_position(node):
        by_position["batch_size"] = size
    defaults = _default_sizes(node, frame)
    for name in dict.fromkeys([*by_position, *_keywords_of(numbers, call), *defaults]):
        if not says_batch(name) and not (frame and _SAYS_COUNT.match(name)):
            continue
        if trails := _argument_trails(numbers, call, name, by_position):
            yield SizeUse(UseKind.ARGUMENT if says_batch(name) else UseKind.COUNT, call, trails, numbers, keyword=name)
        elif name in defaults:
            yield SizeUse(
                UseKind.DEFAULT, call, [NumberTrail.of(Link(call, defaults[name], name))], numbers, keyword=name
            )
    if is_call_of(node, "DataLoader") and _has_unknown_keywords(numbers, call) and "batch_size" not in by_position:
        yield SizeUse(
            UseKind.DEFAULT, call, [NumberTrail.of(Link(call, keyword="batch_size"))], numbers, keyword="batch_size"
        )


def _default_sizes(call: ast.Call, frame: LibraryCall | None) -> dict[str, int]:
    """The batch sizes that the library takes if the call passes none, by keyword."""
    defaults = {name: size for pattern, name, size in _DEFAULTS if _is_called(call, pattern)}
    if frame:
        defaults |= {name: size for name, size in frame.numbers.items() if says_batch(name)}
    return defaults


def _argument_trails(numbers: Numbers, call: Site, name: str, by_position: dict[str, ast.expr]) -> list[NumberTrail]:
    trails = numbers.trails(call.part(by_position[name])) if name in by_position else numbers.of_keyword(call, name)
    if isinstance(given := keyword(call.node, name), (ast.Tuple, ast.List)):  # torchtext's `batch_sizes`
        return [trail for size in given.elts for trail in numbers.trails(call.part(size))]
    return trails


def _is_called(call: ast.Call, pattern: re.Pattern[str]) -> bool:
    owner = last_name(getattr(call.func, "value", None))
    return any(pattern.search(name) for name in (last_name(call), f"{owner}.{last_name(call)}"))


def _size_by_position(call: ast.Call) -> ast.expr | None:
    if not is_call_of(call, "split"):
        return argument(call, _POSITIONS.get(last_name(call), -1))
    owner = last_name(getattr(call.func, "value", None))
    position = 1 if owner == "torch" else 0
    axis = argument(call, position + 1, "dim")
    # NumPy's and TensorFlow's `split` take the number of parts.
    is_by_rows = (axis is None or ast.unparse(axis) == "0") and owner not in ("np", "numpy", "tf", "re")
    size = argument(call, position, "split_size", "split_size_or_sections")
    is_text = isinstance(size, ast.Constant) and isinstance(size.value, str)
    return size if is_by_rows and not is_text else None


def _keywords_of(numbers: Numbers, call: Site) -> Iterator[str]:
    assert isinstance(call.node, ast.Call)
    for given in call.node.keywords:
        if given.arg:
            yield given.arg
        elif mapping := call.part(given.value).value(numbers.record):
            yield from (str(step.key) for target in mapping.objects for step in target.slots)
            yield "batch_size"


def _has_unknown_keywords(numbers: Numbers, call: Site) -> bool:
    assert isinstance(call.node, ast.Call)
    is_spread = any(named.arg is None for named in call.node.keywords)
    return is_spread and not numbers.of_keyword(call, "batch_size") and not keyword(call.node, "batch_sampler")


def rows_taken(subscript: ast.Subscript) -> ast.Slice | None:
    """The slice along the first axis."""
    index = subscript.slice
    first = index.elts[0] if isinstance(index, ast.Tuple) and index.elts else index
    return first if isinstance(first, ast.Slice) else None


def stride_uses(numbers: Numbers, cut: Site) -> Iterator[SizeUse]:
    """A slice that is as wide as its steps. Any other is a window, or a piece of one sample."""
    start, width = bounds_of(numbers.record, cut)
    for operand in (operand for operand in width if numbers.is_steady(operand.site)):
        if numbers.sizes(operand.site) != {1} and any(are_equal(numbers, operand.site, step.site) for step in start):
            yield SizeUse(UseKind.STRIDE, cut, numbers.trails(operand.site), numbers)


def are_equal(numbers: Numbers, one: Site, other: Site) -> bool:
    if numbers.sizes(one) & numbers.sizes(other):
        return True
    origins = [{origin_key(numbers, trail) for trail in numbers.trails(site)} for site in (one, other)]
    return not origins[0].isdisjoint(origins[1])


def origin_key(numbers: Numbers, trail: NumberTrail) -> object:
    """The same for two trails that end at one number, or at one field of something that was loaded."""
    origin = trail.origin
    return origin.spot if origin.size is not None else path_of(numbers.record, origin.site)


def first_size(call: ast.Call) -> ast.expr | None:
    """How many rows a call makes or draws, as `torch.randn(64, 100)` and `random.sample(memory, 64)` do."""
    name = last_name(call)
    if name not in _SHAPE_POSITIONS and name not in ("sample", "choices"):
        return None
    shapes = (given for given in call.args if isinstance(given, (ast.Tuple, ast.List)))
    size = argument(call, -1, "size", "shape", "k", "n", "num_samples") or next(shapes, None)
    if size is None:
        size = argument(call, len(call.args) - 1 if name == "sample" else _SHAPE_POSITIONS.get(name, -1))
    return next(iter(size.elts), None) if isinstance(size, (ast.Tuple, ast.List)) else size


def draw_uses(numbers: Numbers, site: Site) -> Iterator[SizeUse]:
    size = None
    match site.node:
        case ast.Call() if not is_call_of(site.node, "view", "reshape"):
            size = first_size(site.node)
        case ast.Subscript(order, ast.Slice(None, upper)) if is_call_of(order, "randperm", "permutation"):
            size = upper
        case ast.ListComp(_, [ast.comprehension(ast.Name("_"), ast.Call(ast.Name("range"), [count]))]):
            size = count
    if size is not None:
        yield SizeUse(UseKind.DRAW, site, numbers.trails(site.part(size)), numbers)


def gathering_uses(numbers: Numbers, site: Site) -> Iterator[SizeUse]:
    """In a generator: `if len(rows) == n` and `islice(rows, n)`."""
    match site.node:
        case ast.Compare(ast.Call(ast.Name("len")), [ast.Eq() | ast.GtE()], [size]):
            yield SizeUse(UseKind.NAME, site, numbers.trails(site.part(size)), numbers)
        case ast.Call(args=[_, size]) if is_call_of(site.node, "islice"):
            yield SizeUse(UseKind.NAME, site, numbers.trails(site.part(size)), numbers)


def name_uses(numbers: Numbers, site: Site) -> Iterator[SizeUse]:
    """A variable, a field or a keyword that the user calls a batch size."""
    if isinstance(site.node, ast.Call):
        for name in filter(says_batch, _keywords_of(numbers, site)):
            if trails := numbers.of_keyword(site, name):
                yield SizeUse(UseKind.NAME, site, trails, numbers, keyword=name)
    elif isinstance(site.node, ast.Dict):  # of options, for a library
        for key, size in zip(site.node.keys, site.node.values, strict=True):
            if isinstance(key, ast.Constant) and says_batch(str(key.value)):
                yield SizeUse(UseKind.NAME, site, numbers.trails(site.part(size)), numbers, keyword=str(key.value))
    elif isinstance(site.node, PATHS):
        read = field_read(numbers.record, site)
        if says_batch(str(read[1]) if read else last_name(site.node)):
            yield SizeUse(UseKind.NAME, site, numbers.trails(site), numbers)
