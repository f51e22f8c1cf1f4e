"""The first cell of most test notebooks. One pass of `net` over a batch saves about 1.5 MiB."""

SETUP = """
%config GpuMem.warn_above = "8MiB"
import time
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)

class Pause(nn.Identity):
    def forward(self, x):
        time.sleep(0)  # in a test's kernel, this waits until the extension has seen the peak so far
        return x

net = nn.Sequential(nn.Linear(8, 512), nn.GELU(), Pause(), nn.Dropout(0.1), nn.Linear(512, 4))
opt = torch.optim.SGD(net.parameters(), lr=0.1)
batches = [(torch.randn(256, 8), torch.randint(0, 4, (256,))) for _ in range(24)]
"""
