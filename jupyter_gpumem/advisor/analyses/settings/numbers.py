"""Follows an expression back to the numbers that it may stand for, and works out what it comes to."""

from __future__ import annotations

import ast
import math
import operator
from collections.abc import Callable, Iterable
from itertools import product
from typing import Any

from jupyter_gpumem.advisor.analyses.settings.fields import Parameter, Source, field_sources, has_field, lineage
from jupyter_gpumem.advisor.analyses.settings.trails import Key, Link, NumberTrail, Site, field_read, site_of
from jupyter_gpumem.advisor.flow.machine import Record
from jupyter_gpumem.advisor.flow.values import Box, Const, Either, Function, Instance, Place, Stored, Value
from jupyter_gpumem.advisor.source.syntax import argument, arguments_of, is_call_of, keyword, last_name

_MOST_TRAILS = 12
_DEEPEST = 40
_LARGEST_EXPONENT = 40
_OPERATIONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,  # a size is a whole number
    ast.FloorDiv: operator.floordiv,
    ast.Pow: operator.pow,
    ast.LShift: operator.lshift,
}


class Numbers:
    def __init__(self, record: Record, instance: Instance | None = None) -> None:
        """The data flow reads a method that only a library calls on the latest object. `instance` takes its place."""
        self.record, self.instance = record, instance
        self._known: dict[Site, list[NumberTrail]] = {}
        self._depth = 0

    def trails(self, site: Site) -> list[NumberTrail]:
        """One for each number that it may be, such as the two in `64 if has_gpu else 8`. Never empty."""
        if site not in self._known:
            self._known[site] = [NumberTrail.of(Link(site))]  # which also ends a circle
            if self._depth < _DEEPEST:
                self._depth += 1
                found = list(dict.fromkeys(self._follow(site)))[:_MOST_TRAILS]
                self._depth -= 1
                self._known[site] = found or self._known[site]
        return self._known[site]

    def sizes(self, site: Site) -> set[int]:
        return {trail.size for trail in self.trails(site) if trail.size is not None}

    def is_steady(self, site: Site) -> bool:
        """False for a counter, which may happen to be the batch size in a loop's second turn."""
        places = [place for place in self.record.values_at.get(site.node, ()) if place.scope is site.place.scope]
        in_this_run = (place for place in places if place.top.code is site.place.top.code)
        return all(self.sizes(Site(site.node, place)) == self.sizes(site) for place in in_this_run)

    def of_keyword(self, call: Site, name: str) -> list[NumberTrail]:
        """What the call passes under that name, also through `**`. Empty if the source shows nothing."""
        assert isinstance(call.node, ast.Call)
        if given := keyword(call.node, name):
            return self.trails(call.part(given))
        spread = [call.part(named.value).value(self.record) for named in call.node.keywords if named.arg is None]
        found = self.of_sources(source for mapping in spread for source in field_sources(self.record, mapping, [name]))
        return [trail.used_at(call, name) for trail in found]

    def of_sources(self, sources: Iterable[Source]) -> list[NumberTrail]:
        found = []
        for source in sources:
            if isinstance(source, Link):
                found.append(NumberTrail.of(source))
            elif isinstance(source, Parameter):
                found += self._of_parameter(source) or self._of_value(source.value)
            elif isinstance(source, Site):
                found += self.trails(source)
            else:
                found += self._of_value(source)
        return found

    def _follow(self, site: Site) -> list[NumberTrail]:
        match site.node:
            case ast.Constant(number):
                return [NumberTrail.of(Link(site, number))] if type(number) is int else []
            case ast.BinOp(left, operation, right):
                found = self._computed(site.part(left), operation, site.part(right))
            case _:
                found = self._behind(site)
        return [trail.used_at(site) for trail in found]

    def _behind(self, site: Site) -> list[NumberTrail]:
        """The trails of an expression that only passes a number on."""
        node = site.node
        if read := field_read(self.record, site):
            return self._of_field(site, *read)
        value, scope = site.value(self.record), site.place.scope
        if isinstance(node, ast.Name) and scope.function and value in scope.history.get(node.id, [])[:1]:
            default = scope.function.defaults.get(node.id)
            if default and scope.calls[-1] is scope.function.node:  # a library calls it, and may pass anything
                return [*self._of_value(default), NumberTrail(None, ())]
            if (passed := self._of_parameter(Parameter(scope, node.id))) is not None:
                return passed
        if isinstance(node, ast.Call) and (through_call := self._through_call(site, node)) is not None:
            return through_call
        return self._of_value(value, unless_at=site) if value else []

    def _through_call(self, site: Site, call: ast.Call) -> list[NumberTrail] | None:
        """None unless the function is known to give back one of its arguments."""
        if is_call_of(call, "int", "round") and len(call.args) == 1:
            return self.trails(site.part(call.args[0]))
        if is_call_of(call, "field", "Field") and (default := argument(call, 0, "default")):
            return self.trails(site.part(default))
        if is_call_of(call, "min", "max") and len(call.args) == 2:
            return self._bounded(site, call)
        return None

    def _of_value(self, value: Value, unless_at: Site | None = None) -> list[NumberTrail]:
        if isinstance(value, Either):
            return [trail for option in value.inputs for trail in self._of_value(option, unless_at)]
        if isinstance(value, Stored) and value.place:
            stored = value.inputs[0]
            if isinstance(value.node, ast.AugAssign):
                return self._of_update(value.node, value.place)
            if value.expression and Site(value.expression, value.place).value(self.record) is stored:
                return self.trails(Site(value.expression, value.place))
            return self._of_value(stored, unless_at)
        made = site_of(self.record, value)
        return self.trails(made) if made and made != unless_at else []

    def _of_update(self, update: ast.AugAssign, place: Place) -> list[NumberTrail]:
        """For `size *= devices`. Its target is no link, since no number can be written there."""
        trails = []
        for trail in self._computed(Site(update.target, place), update.op, Site(update.value, place)):
            links = tuple(link for link in trail.links if link.site.node is not update.target)
            trails.append(trail._replace(links=links))
        return trails

    def _of_field(self, site: Site, owner: Site, key: Key) -> list[NumberTrail]:
        if of_instance := self._of_instance_field(owner, key):
            return of_instance
        value = owner.value(self.record)
        if value is None:
            return []
        if all(has_field(config, key) for config in value.objects) and (field := site.value(self.record)):
            # `get` may also give its second argument, but not where the key is there.
            return self._of_value(field.inputs[0] if _has_default(site, field) else field, unless_at=site)
        return self.of_sources(field_sources(self.record, value, [key])) or self._of_fallback(site, value)

    def _of_instance_field(self, owner: Site, key: Key) -> list[NumberTrail]:
        """For `self.config.size`, in a method that was read on a stand-in for `instance`."""
        keys = [key]
        while self.instance and not self._is_stand_in(owner) and (read := field_read(self.record, owner)):
            owner, outer_key = read
            keys.insert(0, outer_key)
        return self.of_sources(field_sources(self.record, self.instance, keys)) if self._is_stand_in(owner) else []

    def _of_fallback(self, site: Site, mapping: Value) -> list[NumberTrail]:
        """The 64 of `config.get("size", 64)`, if the source shows that the key is absent."""
        is_absent = all(isinstance(config, Box) and not config.items for config in mapping.objects)
        if is_absent and isinstance(site.node, ast.Call) and len(site.node.args) > 1:
            return self.trails(site.part(site.node.args[-1]))
        return []

    def _is_stand_in(self, site: Site) -> bool:
        value = site.value(self.record)
        if self.instance is None or value is None or not site.place.scope.supposed:
            return False
        return all(
            isinstance(target, Instance) and target.cls in lineage(self.instance.cls) for target in value.objects
        )

    def _of_parameter(self, parameter: Parameter) -> list[NumberTrail] | None:
        """By way of the call, so that one caller's number can be edited alone. None if the call does not show it."""
        scope, name, value = parameter.scope, parameter.name, parameter.value
        function, call = scope.function, scope.calls[-1]
        if function is None or not isinstance(call, ast.Call) or scope.caller is None:
            return None
        calling = Site(call, scope.caller)
        if passed := self.of_keyword(calling, name):
            return passed
        if value is function.defaults.get(name) and not any(named.arg is None for named in call.keywords):
            return self._of_default(function, name, calling)
        given = [site for site in map(calling.part, arguments_of(call)) if site.value(self.record) is value]
        if len(given) == 1:
            return self.trails(given[0])
        return [] if value.node is call else None  # it came in `**`, from somewhere that is not known

    def _of_default(self, function: Function, name: str, calling: Site) -> list[NumberTrail]:
        """The call gets the argument, unless other calls share the default, and so should go down with it."""
        found = self._of_value(function.defaults[name])
        is_its_call = function.name in (last_name(calling.node), "__init__", "__call__")
        if not is_its_call or calling.value(self.record) is None:
            return found
        callers = {run.calls[-1] for run in self.record.scopes[function.name] if run.function is function}
        is_literal = isinstance(function.defaults[name], Const)
        if is_literal and (len(callers) == 1 or (function.place.code.file and not calling.place.code.file)):
            found = [trail._replace(links=()) for trail in found]
        return [trail.used_at(calling, name) for trail in found]

    def _bounded(self, site: Site, call: ast.Call) -> list[NumberTrail]:
        """`min(size, len(rows))` is the size, with a short last batch. `max(1, size)` is the size too."""
        found = []
        for one, other in product(*(self.trails(site.part(bound)) for bound in call.args)):
            if is_call_of(call, "min"):
                found.append(min(one, other, key=lambda trail: trail.size or math.inf))
            elif 1 in (one.size, other.size):
                found.append(other if one.size == 1 else one)
        return found

    def _computed(self, left: Site, operation: ast.operator, right: Site) -> list[NumberTrail]:
        """Each result, with the links of the operand that it is in proportion to."""
        found = []
        for one, other in product(self.trails(left), self.trails(right)):
            followed = None
            if isinstance(operation, ast.Mult):  # of `16 * devices`, the batch is the larger
                followed = max(one, other, key=lambda trail: trail.origin.size or 0)
            elif isinstance(operation, (ast.Div, ast.FloorDiv)) and other.size:
                followed = one
            links = followed.links if followed and followed.origin.size else ()
            found.append(NumberTrail(_result(one.size, operation, other.size), links))
        return found


def _has_default(site: Site, field: Value) -> bool:
    return isinstance(site.node, ast.Call) and isinstance(field, Either)


def _result(left: int | None, operation: ast.operator, right: int | None) -> int | None:
    compute = _OPERATIONS.get(type(operation))
    if compute is None or left is None or right is None or right <= 0:
        return None
    if isinstance(operation, (ast.Pow, ast.LShift)) and (right > _LARGEST_EXPONENT or left > 2**_LARGEST_EXPONENT):
        return None
    return int(compute(left, right))
