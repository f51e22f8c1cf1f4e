"""Forked processes beside CUDA and NVML."""

import pytest

from tests.support.kernel import MIB, Kernel

pytestmark = [pytest.mark.cuda, pytest.mark.kernel]


def test_forked_ranks_can_start_cuda_and_each_reports_its_own():
    with Kernel() as kernel:
        kernel.ok("""
            import torch, jupyter_gpumem
            def work(rank):
                device = f"cuda:{rank % torch.cuda.device_count()}"
                torch.empty((1 + rank) * 2**28, dtype=torch.uint8, device=device)
            watched = jupyter_gpumem.watch_ranks(work)
        """)
        kernel.ok("%gpumem")
        kernel.ok("torch.multiprocessing.start_processes(watched, nprocs=2, start_method='fork')")
        table = kernel.ok("watched.report").result
        assert table.startswith("Rank 1 differs: its GPU peak is 256 MiB above that of any other rank.")
        assert not kernel.value("torch.cuda.is_initialized()")


def test_workers_run_after_cuda_and_nvml_have_started():
    with Kernel() as kernel:
        kernel.ok("import torch, jupyter_gpumem\nweights = torch.empty(2**26, dtype=torch.uint8, device='cuda')")
        assert kernel.report()["memory"]["cuda:0"]["device_used"] > 64 * MIB
        kernel.ok("""
            def watched_collate(items):
                with jupyter_gpumem.watch() as watched:
                    total = sum(items)
                return total, list(watched.report.memory), list(watched.report.problems)
            seen = list(torch.utils.data.DataLoader(range(4), 2, num_workers=2, collate_fn=watched_collate))
        """)
        assert kernel.value("seen") == [[1, ["ram"], []], [5, ["ram"], []]]
        assert kernel.report()["memory"]["cuda:0"]["after"] == 64 * MIB
