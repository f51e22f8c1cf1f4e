"""The settings, for `%config GpuMem...` and IPython's config files."""

from __future__ import annotations

from typing import Any

from traitlets import Bool, List, TraitError, TraitType, Unicode, observe, validate
from traitlets.config import Configurable

from jupyter_gpumem.model.sizes import parse_size
from jupyter_gpumem.recording.options import Options
from jupyter_gpumem.shell.command import unknown


class SizeTrait(TraitType):  # type: ignore[type-arg]
    info_text = "a size such as '8GiB'"

    def validate(self, owner: Any, value: Any) -> Any:
        try:
            parse_size(value)
        except ValueError as error:
            raise TraitError(f"GpuMem.{self.name}: {error}") from None
        return value


class Codes(List):  # type: ignore[type-arg]
    """A list, or one string with commas."""

    def set(self, owner: Any, value: Any) -> None:
        super().set(owner, value.replace(",", " ").split() if isinstance(value, str) else value)


class GpuMem(Configurable):
    warn_above = SizeTrait("32MiB", help="Waste below this is not reported.").tag(config=True)
    ram_limit = SizeTrait(None, allow_none=True, help="A limit on RAM, where it is tighter than those detected.").tag(
        config=True
    )
    guard = Bool(default_value=False, help="Stop a cell with MemoryGuardError just before the RAM limit.").tag(
        config=True
    )
    journal = Bool(default_value=True, help="Keep a record that explains the kernel's death to the next one.").tag(
        config=True
    )
    always_report = Bool(default_value=False, help="Show the full report under every cell, as %%gpumem does.").tag(
        config=True
    )
    ignore = Codes(Unicode(), help="Codes of the rules to drop.").tag(config=True)

    def __init__(self, **keywords: Any) -> None:
        self.options = Options()
        super().__init__(**keywords)

    def update_config(self, config: Any) -> None:
        names = self.trait_names(config=True)
        for name in config.get("GpuMem", ()):
            if name not in names:
                raise TraitError(f"GpuMem: {unknown('setting', name, names)}")
        super().update_config(config)

    @validate("ignore")
    def _check_rules(self, proposal: Any) -> Any:
        from jupyter_gpumem.advisor.rules import all_rules

        codes = [rule.code for rule in all_rules()]
        for code in proposal.value:
            if code not in codes:
                raise TraitError(f"GpuMem.ignore: {unknown('rule', code, codes)}")
        return proposal.value

    @observe("warn_above", "ram_limit", "guard", "always_report", "ignore")
    def _update_options(self, change: Any) -> None:
        self.options.warn_above = parse_size(self.warn_above)
        self.options.ram_limit = None if self.ram_limit is None else parse_size(self.ram_limit)
        self.options.guard = self.guard
        self.options.always_report = self.always_report
        self.options.ignore = tuple(self.ignore)
