"""Changes a number at the place where the user has written it."""

from __future__ import annotations

import ast
import math
import re
from collections.abc import Collection, Iterator

from jupyter_gpumem.advisor.analyses.settings.search import Setting
from jupyter_gpumem.advisor.analyses.settings.sharing import layer_sizes, numbers_of, spared_spots
from jupyter_gpumem.advisor.analyses.settings.trails import Link, NumberTrail, Site, Spot, field_read, path_of
from jupyter_gpumem.advisor.analyses.settings.twins import Twins
from jupyter_gpumem.advisor.analyses.step import MeasuredStep
from jupyter_gpumem.advisor.fixes.arguments import replace_node, set_keyword
from jupyter_gpumem.advisor.fixes.draft import Draft
from jupyter_gpumem.advisor.flow.values import Place, handed_on
from jupyter_gpumem.advisor.source.rewrite import CannotRewrite, Rewrite
from jupyter_gpumem.advisor.source.syntax import PATHS, is_call_of, nodes_of, root_name

# What these make can be assigned to. A config of another library may be frozen.
_GIVE_DICTS = ("json.", "omegaconf.", "toml", "yaml.")
_GIVE_OBJECTS = ("argparse.", "easydict.", "omegaconf.", "types.")


def set_batch_size(draft: Draft, step: MeasuredStep, batch: int) -> None:
    if step.setting is None:
        raise CannotRewrite("the source does not show where the batch size is set")
    lower_setting(draft, step.setting, batch)


def lower_setting(draft: Draft, setting: Setting, new: int) -> None:
    """Also changes every number that must stay in step with the setting."""
    if new >= setting.size:
        raise CannotRewrite(f"the batch size is no more than {new:,} already")
    if setting.path.is_taken_once and any(is_call_of(trail.origin.site.node, "len") for trail in setting.trails):
        raise CannotRewrite("the one batch is meant to have all the data")
    twins, spared = Twins(draft.evidence, setting), spared_spots(draft.evidence, setting)
    _write(draft, [*setting.trails, *twins.sizes()], setting.size, new, spared)
    for site, count in twins.counts():
        replace_node(draft.at(site.place), site.node, str(math.ceil(count * setting.size / new)))


def set_argument(draft: Draft, call: ast.Call, place: Place, name: str, new: int, *, old: int | None = None) -> None:
    """Make a library's call get `name=new`. `old` is what it got in the run, where that is known."""
    site = _evaluated(draft, call, place)
    trails = numbers_of(draft.evidence).of_keyword(site, name)
    _set(draft, trails or [NumberTrail.of(Link(site, keyword=name))], old, new)


def _evaluated(draft: Draft, node: ast.expr, place: Place) -> Site:
    """Inside a comprehension or a `with`, an expression has another place than its statement."""
    places = list(draft.program.record.values_at.get(node, ()))
    return Site(node, place if place in places or not places else places[-1])


def _set(draft: Draft, trails: list[NumberTrail], old: int | None, new: int) -> None:
    """Where the source and the run leave open which number it was, the use itself is edited."""
    if old is None and len({trail.size for trail in trails}) == 1:
        old = trails[0].size
    matching = [trail for trail in trails if trail.size == old]
    if old and not matching:
        matching = [trail for trail in trails if trail.may_come_to(old)]
    if old and matching:
        _write(draft, matching, old, new, layer_sizes(draft.evidence))
    else:
        _write_at(draft, trails[0].links[0], new)


def _write(draft: Draft, trails: list[NumberTrail], old: int, new: int, spared: Collection[Spot]) -> None:
    """Each trail is edited as near to its origin as gives exactly the new number."""
    written: set[Spot] = set()
    for trail in trails:
        exact = [link for link in trail.links if link.spot not in spared and _gives_exactly(trail, link, old, new)]
        if not exact:
            raise CannotRewrite(f"the {old:,} on line {trail.origin.site.node.lineno} also sets the size of a layer")
        link = exact[-1]
        if link.spot in written:
            continue
        written.add(link.spot)
        if link is trail.origin and link.size is None and not link.keyword:
            _write_unknown(draft, link.site, new, spared)
        else:
            _write_at(draft, link, (link.size or old) * new // old)


def _gives_exactly(trail: NumberTrail, link: Link, old: int, new: int) -> bool:
    """Whether an edit at `link` can turn `old` into `new`. An origin of another size must scale to a whole number."""
    if link.size is None or link.size == old:
        return True
    return link is trail.origin and link.size * new % old == 0


def _write_at(draft: Draft, link: Link, number: int) -> None:
    rewrite, node = draft.at(link.site.place), link.site.node
    if link.flag is not None:
        pattern = rf"((?<![\w-]){re.escape(link.flag)}[=\s]*)\d+"
        replace_node(rewrite, node, re.sub(pattern, rf"\g<1>{number}", rewrite.text(node), count=1))
    elif link.keyword and isinstance(node, ast.Call):
        spread = [keyword.value for keyword in node.keywords if keyword.arg is None]
        if spread:  # it may have that key already
            rewrite.surround(spread[-1], "{**", f', "{link.keyword}": {number}}}')
        else:
            set_keyword(rewrite, node, link.keyword, str(number))
    else:
        replace_node(rewrite, node, str(number))


def _write_unknown(draft: Draft, read: Site, number: int, spared: Collection[Spot]) -> None:
    """The number comes from outside the source, as from a YAML file. It is set anew after loading, or at each read."""
    node = read.node
    if isinstance(node, ast.Call) and not is_call_of(node, "len") and not field_read(draft.program.record, read):
        draft.at(read.place).surround(node, "min(", f", {number})")  # the call may do more, as `trial.suggest_int` does
        return
    reads = list(_same_reads(draft, read))
    free = [site for site in reads if (site.node, "") not in spared]
    if free == reads and (loading := _loading_of(draft, read)):
        name, place = loading
        path = Rewrite(read.place.source).text(node).replace(root_name(node), name, 1)
        draft.at(place).insert_after(place.stmt, f"{path} = {number}")
        return
    for site in free:
        replace_node(draft.at(site.place), site.node, str(number))


def _same_reads(draft: Draft, read: Site) -> Iterator[Site]:
    yield read
    record = draft.program.record
    path = path_of(record, read)
    if not path[0] or not (isinstance(read.node, ast.Name) or field_read(record, read)):
        return
    for node, places in record.values_at.items():
        if isinstance(node, (*PATHS, ast.Call)) and not isinstance(getattr(node, "ctx", None), ast.Store):
            sites = (Site(node, place) for place in places)
            site = next((site for site in sites if path_of(record, site) == path), None)
            # Before Python 3.12, what stands in an f-string has no true position.
            if site and node not in nodes_of(ast.expr, nodes_of(ast.JoinedStr, site.place.stmt)):
                yield site


def _loading_of(draft: Draft, read: Site) -> tuple[str, Place] | None:
    """The variable that a config is loaded into, and where. None unless a line below can set the field for good."""
    root, has_attributes = read.node, False
    while isinstance(root, ast.Attribute) or (isinstance(root, ast.Subscript) and isinstance(root.slice, ast.Constant)):
        has_attributes |= isinstance(root, ast.Attribute)
        root = root.value
    value = read.part(root).value(draft.program.record)
    if root is read.node or not isinstance(root, ast.Name) or value is None or len(value.objects) > 1:
        return None
    config = value.objects[0]
    is_updated_later = bool(config.items)
    if is_updated_later or not config.maker.startswith(_GIVE_OBJECTS if has_attributes else _GIVE_DICTS):
        return None
    for store in handed_on([value]):
        match store.node:
            case ast.Assign([ast.Name(name)]) if store.place:
                return name, store.place
    return None
