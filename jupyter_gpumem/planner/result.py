"""What `estimate()` returns. It holds numbers and strings only, so `Out` can keep it without keeping the model."""

from __future__ import annotations

from typing import Any

from jupyter_gpumem.model.estimate import Prediction
from jupyter_gpumem.probes.host import is_colab
from jupyter_gpumem.render import estimate
from jupyter_gpumem.render.charts import estimate as estimate_chart


class Estimate(Prediction):
    def figure(self) -> Any:
        """Peak against batch size, as a plotly figure."""
        return estimate_chart.figure(self)

    def __repr__(self) -> str:
        return estimate.as_text(self)

    def _ipython_display_(self) -> None:
        from IPython.core.getipython import get_ipython
        from IPython.display import display

        display({"text/plain": estimate.as_text(self), "text/html": estimate.as_html(self)}, raw=True)
        if self.curve:
            display(estimate_chart.bundle(self, is_colab(get_ipython())), raw=True)
