"""The way of a number, from an expression that uses it back to where it is written."""

from __future__ import annotations

import ast
from typing import NamedTuple

from jupyter_gpumem.advisor.flow.machine import Record
from jupyter_gpumem.advisor.flow.values import Place, Value, constant_key

Key = str | int
Spot = tuple[ast.expr, str]  # in the source, whichever call of its function ran it


class Site(NamedTuple):
    """One evaluation of an expression."""

    node: ast.expr
    place: Place

    def part(self, node: ast.expr) -> Site:
        return Site(node, self.place)

    def value(self, record: Record) -> Value | None:
        return record.values_at.get(self.node, {}).get(self.place)


class Link(NamedTuple):
    """A place on the way at which another number could be written."""

    site: Site
    size: int | None = None  # what it comes to, if the source shows that
    keyword: str = ""  # the site is a call that does not name this argument, and could
    flag: str | None = None  # the site is a string of a command line, and has the digits after this text

    @property
    def spot(self) -> Spot:
        return self.site.node, self.keyword


class NumberTrail(NamedTuple):
    """Each link is in proportion to the one before it, as `BATCH` is to `BATCH * 2`."""

    size: int | None  # what the use comes to, if the source shows that
    links: tuple[Link, ...]  # the use first

    @staticmethod
    def of(link: Link) -> NumberTrail:
        return NumberTrail(link.size, (link,))

    def used_at(self, site: Site, keyword: str = "") -> NumberTrail:
        return NumberTrail(self.size, (Link(site, self.size, keyword), *self.links))

    @property
    def origin(self) -> Link:
        return self.links[-1]

    @property
    def spots(self) -> set[Spot]:
        return {link.spot for link in self.links}

    def may_come_to(self, size: int) -> bool:
        """`16 * devices` may come to any multiple of 16, and a value from a file to anything."""
        return self.size == size if self.size is not None else size % (self.origin.size or 1) == 0


def site_of(record: Record, value: Value) -> Site | None:
    """The expression that made the value."""
    if value in record.numbers:
        return Site(*record.numbers[value])
    if value.place is None or not isinstance(value.node, ast.expr):
        return None
    site = Site(value.node, value.place)
    found = site.value(record)
    return site if found is not None and value in (found, *found.objects) else None


def field_read(record: Record, site: Site) -> tuple[Site, Key] | None:
    """The owner and the key, for `config.size`, `config["size"]`, `config.get("size")` and `getattr`."""
    match site.node:
        case ast.Attribute(owner, name):
            return site.part(owner), name
        case (
            ast.Subscript(owner, key)
            | ast.Call(ast.Attribute(owner, "get" | "pop"), [key, *_])
            | ast.Call(ast.Name("getattr"), [owner, key, *_])
        ):
            value = site.part(key).value(record)
            step = constant_key(value) if value else None
            return (site.part(owner), step.key) if step else None
    return None


def path_of(record: Record, site: Site) -> tuple[tuple[Value, ...], tuple[Key, ...]]:
    """What tells that two expressions read the same thing: the objects at their root, and the keys from there."""
    keys: list[Key] = []
    while read := field_read(record, site):
        site, key = read
        keys.insert(0, key)
    root = site.value(record)
    return (root.objects if root else ()), tuple(keys)
