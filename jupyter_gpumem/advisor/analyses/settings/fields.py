"""Finds what set a field of a config, where the data flow loses sight of it.

`EasyDict(a)`, `OmegaConf.create(a)` and `Namespace(**a)` all have the fields of `a`. So the key is looked for in
whatever a config was made from, and no library has to be known for that.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jupyter_gpumem.advisor.analyses.settings.parsers import PARSES, option_sources
from jupyter_gpumem.advisor.analyses.settings.trails import Key, Link, Site, field_read, site_of
from jupyter_gpumem.advisor.flow.machine import Record
from jupyter_gpumem.advisor.flow.values import Class, ClassValue, Imported, Instance, Scope, Value, is_import_of
from jupyter_gpumem.advisor.source.syntax import is_call_of, keyword
from jupyter_gpumem.model.paths import Step


class Parameter(NamedTuple):
    """As one call of a function got it."""

    scope: Scope
    name: str

    @property
    def value(self) -> Value:
        return self.scope.history[self.name][0]


Source = Site | Link | Value | Parameter
Lead = tuple[Source, Sequence[Key]]  # a place to look, with the keys that are still to be followed there

_DEEPEST = 16
# These attributes hold the arguments that their owner was made with: Lightning's, wandb's and Python's.
_VIEWS = ("hparams", "config", "__dict__")


def field_sources(record: Record, owner: Value | None, keys: Sequence[Key], depth: int = 0) -> list[Source]:
    """What set `owner[keys[0]][keys[1]]...`, whether those are items or attributes. Empty if nothing shows that."""
    if owner is None or depth > _DEEPEST:
        return []
    if not keys:
        return [owner]
    found: list[Source] = []
    for config in owner.objects:
        for inner, rest in _places_to_look(record, config, tuple(keys)):
            if sources := _look(record, inner, rest, depth + 1):
                found += sources
                break
    return found


def has_field(owner: Value, key: Key) -> bool:
    """Whether the data flow knows that field by itself."""
    if isinstance(owner, Imported):
        return not owner.dotted.endswith(_VIEWS)
    return _own_field(owner, key) is not None and not owner.items


def _look(record: Record, inner: Source, keys: Sequence[Key], depth: int) -> list[Source]:
    if not keys or isinstance(inner, Link):
        return [inner]
    if isinstance(inner, Site):
        return field_sources(record, inner.value(record), keys, depth)
    return field_sources(record, inner.value if isinstance(inner, Parameter) else inner, keys, depth)


def _own_field(owner: Value, key: Key) -> Value | None:
    found = owner.slots.get(Step(is_attribute=True, key=key)) or owner.slots.get(Step(is_attribute=False, key=key))
    if found is None and isinstance(owner, (Instance, ClassValue)):
        return owner.cls.find(str(key))
    return found


def _places_to_look(record: Record, config: Value, keys: tuple[Key, ...]) -> Iterator[Lead]:
    """What was set last comes first."""
    key, rest = keys[0], keys[1:]
    if config.items:
        for call in reversed(record.calls):
            if call.name == ".update" and call.receiver and config in call.receiver.objects:
                yield from _in_arguments(Site(call.node, call.place), keys)
    if (field := _own_field(config, key)) is not None:
        yield field, rest
        if not all(target.part_of for target in field.objects):
            return
    if key in _VIEWS and rest:
        yield config, rest
    yield from _in_origin(record, config, keys)


def _in_origin(record: Record, config: Value, keys: tuple[Key, ...]) -> Iterator[Lead]:
    if is_import_of(config, "wandb.config"):
        for call in reversed(record.calls):
            if call.name in ("wandb.init", "wandb.config.update"):
                yield from _in_arguments(Site(call.node, call.place), keys)
    elif isinstance(config, Instance):
        yield from _in_constructor(record, config, keys)
    elif config.part_of and config.place and isinstance(config.node, ast.Attribute):
        yield config.part_of, (config.node.attr, *keys)
    elif made := site_of(record, config):
        yield from _in_making(record, made, keys)
    elif config.inputs and isinstance(config.node, ast.Tuple):  # `args, others = parser.parse_known_args()`
        yield config.inputs[0], keys


def _in_making(record: Record, made: Site, keys: tuple[Key, ...]) -> Iterator[Lead]:
    if read := field_read(record, made):
        owner, key = read
        is_parsed = key == 0 and is_call_of(owner.node, *PARSES)
        yield owner, keys if is_parsed else (key, *keys)
        return
    match made.node:
        case ast.Dict(names, values):
            spread = [value for name, value in zip(names, values, strict=True) if name is None]
            yield from ((made.part(mapping), keys) for mapping in reversed(spread))
        case ast.BinOp(left, ast.BitOr(), right):
            yield from ((made.part(side), keys) for side in (right, left))
        case ast.Call(ast.Attribute(_, name)) if name in PARSES:
            yield from ((source, keys[1:]) for source in option_sources(record, made, str(keys[0])))
        case ast.Call() if default := keyword(made.node, "default_factory"):  # a dataclass's field
            yield made.part(default), keys
        case ast.Call(callee):
            yield from _in_arguments(made, keys)
            # A dataclass has its defaults, and `config.copy()` has all that `config` has.
            yield made.part(callee.value if isinstance(callee, ast.Attribute) else callee), keys


def _in_arguments(call: Site, keys: tuple[Key, ...]) -> Iterator[Lead]:
    assert isinstance(call.node, ast.Call)
    if given := keyword(call.node, str(keys[0])):
        yield call.part(given), keys[1:]
    configs = [*call.node.args, *(named.value for named in call.node.keywords if named.arg in (None, *_VIEWS))]
    yield from ((call.part(config), keys) for config in reversed(configs))


def _in_constructor(record: Record, instance: Value, keys: tuple[Key, ...]) -> Iterator[Lead]:
    """`save_hyperparameters()` and `self.__dict__.update(...)` make fields of what `__init__` was given."""
    if made := site_of(record, instance):
        yield from _in_arguments(made, keys)
    for scope in record.scopes.get("__init__", ()):
        if self_in(scope) is instance and scope.history.get(str(keys[0])):
            yield Parameter(scope, str(keys[0])), keys[1:]


def self_in(scope: Scope) -> Value | None:
    """The object that a method was called on."""
    function = scope.function
    if function is None or function.owner is None or not function.node.args.args:
        return None
    return next((store.objects[0] for store in scope.history.get(function.node.args.args[0].arg, ())), None)


def lineage(cls: Class) -> list[Class]:
    """The class, and those of the user's that it extends."""
    return [cls, *(ancestor for base in cls.bases for ancestor in lineage(base))]
