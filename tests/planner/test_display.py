from base64 import b64decode
from xml.etree import ElementTree

import pytest

from tests.support.kernel import Kernel

pytestmark = pytest.mark.kernel


def test_an_estimate_shows_a_table_and_a_chart_with_the_limit():
    with Kernel(extension=False) as kernel:
        kernel.ok("import jupyter_gpumem, sys; assert not {'torch', 'plotly'} & set(sys.modules)")
        *progress, table, chart, modules = kernel.ok("""
            import torch
            model = torch.nn.Linear(1024, 1024)
            def step(batch, tag): return model(torch.randn(batch, 512, 1024)).relu().mean()
            optimizer = torch.optim.AdamW(model.parameters())
            jupyter_gpumem.estimate(step, model=model, optimizer=optimizer, memory="4GiB", batch=999, tag="<i>")
        """).displays
    for form in ("text/plain", "text/html"):
        assert "does not fit in 4.00 GiB" in table[form]
        assert "Batch 333, accumulated 3 times" in table[form]
    assert "<i>" not in table["text/html"]
    figure = chart["application/vnd.plotly.v1+json"]
    limit, (batches, peaks) = figure["layout"]["shapes"][0]["y0"], (figure["data"][0][it] for it in "xy")
    assert limit == pytest.approx(3.88)
    largest = max(batch for batch, peak in zip(batches, peaks, strict=True) if peak <= limit)
    assert f"The largest batch that fits is {largest}." in table["text/plain"]
    assert progress[0]["text/plain"].startswith("Looking for a way") and progress[-1] == {"text/plain": ""}
    drawing = b64decode(chart["text/html"].partition("base64,")[2].partition('"')[0])
    assert "limit: 3.88 GiB of 4.00 GiB is safe to use" in ElementTree.fromstring(drawing).itertext()
    bars = {it["name"]: it for it in modules["application/vnd.plotly.v1+json"]["data"]}
    assert sum(bars["Weights"]["x"]) == pytest.approx(4 / 1024, rel=0.01)


def test_the_configured_ram_limit_is_the_default():
    with Kernel() as kernel:
        kernel.ok("""
            import torch, jupyter_gpumem
            %config GpuMem.ram_limit = "2GiB"
            model = torch.nn.Linear(1024, 1024)
            said = jupyter_gpumem.estimate(lambda batch: model(torch.ones(batch, 1024)).sum(), model=model, batch=2)
        """)
        budget = kernel.value("said.to_dict()")["budget"]
    assert 2**30 < budget["usable_bytes"] < budget["limit_bytes"] == 2**31
