import runpy

from jupyter_gpumem.panel.hosts.widget import PanelWidget
from jupyter_gpumem.panel.protocol import WidgetState
from tests.support.kernel import ROOT


def test_the_typescript_is_current():
    script = runpy.run_path(str(ROOT / "scripts" / "protocol.py"))
    assert script["FILE"].read_text(encoding="utf-8") == script["text"](), "run `make protocol`"


def test_the_widget_has_the_traits_that_the_view_reads():
    own = {name for name in PanelWidget.class_own_traits(sync=True) if not name.startswith("_")}
    assert own == set(WidgetState.__annotations__)
