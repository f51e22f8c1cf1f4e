"""What `estimate()` and `plan()` return. It holds nothing of the user's, so `Out` can keep it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import fields, replace
from typing import Any

from jupyter_gpumem.model.estimate import Prediction
from jupyter_gpumem.probes.host import is_colab
from jupyter_gpumem.render import estimate
from jupyter_gpumem.render.charts import estimate as batch_chart
from jupyter_gpumem.render.charts import modules as module_chart

Later = Mapping[tuple[str, ...], Callable[[], Mapping[str, Any]]]
_FIELDS = tuple(field.name for field in fields(Prediction))


class Estimate:
    """Has the fields of `Prediction`. Those that take further traces may be worked out when they are first read."""

    def __init__(self, known: Prediction, later: Later | None = None) -> None:
        self._known, self._later = known, dict(later or {})

    def __getattr__(self, name: str) -> Any:
        if name not in _FIELDS:
            raise AttributeError(f"An estimate has no attribute {name!r}.")
        return getattr(self._with(name), name)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *_FIELDS]

    def __reduce__(self) -> tuple[Any, ...]:
        return Estimate, (self._with(*_FIELDS),)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Estimate) and self.to_dict() == other.to_dict()

    def _with(self, *names: str) -> Prediction:
        pending = [group for group in self._later if set(group) & set(names)]
        for group in pending:
            self._known = replace(self._known, **self._later[group]())
            del self._later[group]  # only now, so that work which was interrupted is taken up again
        return self._known

    def to_dict(self) -> dict[str, Any]:
        """All of it as plain JSON."""
        return self._with(*_FIELDS).to_dict()

    def figure(self) -> Any:
        """Peak against batch size, as a plotly figure."""
        return batch_chart.figure(self._with("curve"))

    def module_figure(self) -> Any:
        """What each module has at the peak, as a plotly figure."""
        return module_chart.figure(self._known)

    def __repr__(self) -> str:
        return estimate.as_text(self._with(*_FIELDS))

    def _ipython_display_(self) -> None:
        from IPython.core.getipython import get_ipython
        from IPython.display import display

        prediction, on_colab = self._with(*_FIELDS), is_colab(get_ipython())
        display({"text/plain": estimate.as_text(prediction), "text/html": estimate.as_html(prediction)}, raw=True)
        if not hasattr(get_ipython(), "kernel"):
            return
        if prediction.curve:
            display(batch_chart.bundle(prediction, on_colab=on_colab), raw=True)
        if len(prediction.modules) > 1:
            display(module_chart.bundle(prediction, on_colab=on_colab), raw=True)
