import runpy

from jupyter_gpumem.advisor.pages import rule_pages
from jupyter_gpumem.shell.commands import all_commands
from jupyter_gpumem.shell.settings import GpuMem
from tests.support.kernel import ROOT


def test_the_rule_pages_are_current():
    written = {it.name: it.read_text(encoding="utf-8") for it in (ROOT / "docs" / "rules").glob("*.md")}
    assert written == runpy.run_path(str(ROOT / "scripts" / "rule_pages.py"))["files"](), "run `make docs`"


def test_each_page_says_why_how_to_fix_and_when_not_to_trust_it():
    for code, page in rule_pages().items():
        for heading in ("Why it costs memory", "Fix", "When results change", "False alarms"):
            assert f"\n## {heading}\n" in page, code


def test_the_manual_has_every_command_and_setting():
    manual = (ROOT / "docs" / "commands.md").read_text(encoding="utf-8")
    words = [*(f"`%gpumem {it}" for it in all_commands()), *(f"`{it}`" for it in GpuMem.class_own_traits(config=True))]
    assert [it for it in words if it not in manual] == []
