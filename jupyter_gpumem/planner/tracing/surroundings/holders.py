"""The places in which objects are held: containers, attributes and variables. Each notes what it holds now.

None of them calls a method that the user or a library may have overridden.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from operator import is_
from types import CellType, MemberDescriptorType, ModuleType
from typing import Any

from jupyter_gpumem.probes.scan.kinds import class_variables

_ABSENT = object()


class ValueHolder:
    """By itself, one that cannot change, such as a tuple."""

    can_replace = False

    def __init__(self, values: Iterable[Any]) -> None:
        self.values = list(values)

    def name(self, index: int) -> str | None:
        """What the user's code calls that value."""
        return None

    def replace(self, index: int, value: object) -> None:
        raise NotImplementedError

    def restore(self) -> None:
        pass


class Elements(ValueHolder):
    """A list, a deque or a set."""

    def __init__(self, container: Any, base: Any) -> None:
        super().__init__(base.__iter__(container))
        self._container, self._base, self.can_replace = container, base, base is not set

    def replace(self, index: int, value: object) -> None:
        self._base.__setitem__(self._container, index, value)

    def restore(self) -> None:
        base = self._base
        if not _is_same(list(base.__iter__(self._container)), self.values):
            base.clear(self._container)
            (base.update if base is set else base.extend)(self._container, self.values)


class Entries(ValueHolder):
    """A dict, which may be an object's attributes."""

    can_replace = True

    def __init__(self, mapping: Any, *, has_names: bool) -> None:
        self._mapping, self._has_names = mapping, has_names
        self._base: Any = OrderedDict if issubclass(type(mapping), OrderedDict) else dict  # it keeps its order apart
        self._keys = list(self._base.keys(mapping))
        super().__init__(self._base.values(mapping))

    def name(self, index: int) -> str | None:
        return str(self._keys[index]) if self._has_names else None

    def replace(self, index: int, value: object) -> None:
        self._base.__setitem__(self._mapping, self._keys[index], value)

    def restore(self) -> None:
        base, mapping = self._base, self._mapping
        if not (_is_same(list(base.keys(mapping)), self._keys) and _is_same(list(base.values(mapping)), self.values)):
            base.clear(mapping)
            for key, value in zip(self._keys, self.values, strict=True):
                base.__setitem__(mapping, key, value)


class _Named(ValueHolder):
    """Variables that are read and written one by one. One that did not exist is deleted again."""

    can_replace = True

    def __init__(self, names: Iterable[str]) -> None:
        self._names = list(names)
        super().__init__(map(self._get, self._names))

    def name(self, index: int) -> str | None:
        return self._names[index]

    def replace(self, index: int, value: object) -> None:
        self._set(self._names[index], value)

    def restore(self) -> None:
        for name, value in zip(self._names, self.values, strict=True):
            if self._get(name) is value:
                continue
            if value is _ABSENT:
                self._delete(name)
            else:
                self._set(name, value)

    def _get(self, name: str) -> object:
        raise NotImplementedError

    def _set(self, name: str, value: object) -> None:
        raise NotImplementedError

    def _delete(self, name: str) -> None:
        raise NotImplementedError


class Globals(_Named):
    """Those of a module's variables that a function names."""

    def __init__(self, scope: dict[str, Any], names: Iterable[str]) -> None:
        self._scope = scope
        super().__init__(names)

    def _get(self, name: str) -> object:
        return self._scope.get(name, _ABSENT)

    def _set(self, name: str, value: object) -> None:
        self._scope[name] = value

    def _delete(self, name: str) -> None:
        if not issubclass(type(self._scope[name]), ModuleType):  # Python would not bind a package's module again
            del self._scope[name]


class Closure(_Named):
    def __init__(self, names: Iterable[str], cells: Iterable[CellType]) -> None:
        self._cells = dict(zip(names, cells, strict=True))
        super().__init__(self._cells)

    def _get(self, name: str) -> object:
        with suppress(ValueError):  # not yet assigned
            return self._cells[name].cell_contents
        return _ABSENT

    def _set(self, name: str, value: object) -> None:
        self._cells[name].cell_contents = value

    def _delete(self, name: str) -> None:
        del self._cells[name].cell_contents


class Slots(_Named):
    def __init__(self, owner: object, slots: dict[str, MemberDescriptorType]) -> None:
        self._owner, self._slots = owner, slots
        super().__init__(slots)

    def _get(self, name: str) -> object:
        with suppress(AttributeError):  # it is empty
            return self._slots[name].__get__(self._owner)
        return _ABSENT

    def _set(self, name: str, value: object) -> None:
        self._slots[name].__set__(self._owner, value)

    def _delete(self, name: str) -> None:
        self._slots[name].__delete__(self._owner)


class ClassVariables(_Named):
    def __init__(self, cls: type) -> None:
        self._class = cls
        super().__init__(class_variables(cls))

    def _get(self, name: str) -> object:
        return class_variables(self._class).get(name, _ABSENT)

    def _set(self, name: str, value: object) -> None:
        type.__setattr__(self._class, name, value)


def _is_same(now: Sequence[Any], before: Sequence[Any]) -> bool:
    return len(now) == len(before) and all(map(is_, now, before))
