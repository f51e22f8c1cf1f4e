"""What the tests of the commands share."""

import re

SETUP = '%config GpuMem.warn_above = "8MiB"\nimport numpy as np\nimport torch\nfrom torch import nn'
VIEWS = "rows = []\nfor k in range(3):\n    rows.append(np.ones(2**20)[:4])"


def row(reply, start):
    """The cells of the table row that begins so."""
    return next(re.split(r"\s{2,}", it) for it in reply.shown.splitlines() if it.startswith(start))
