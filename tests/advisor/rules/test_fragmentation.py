def test_fragmentation_is_told_from_a_full_device(cramped_notebook):
    cramped_notebook.ok("""
        torch.empty(900 * 2**20, dtype=torch.uint8, device="cuda"); pass
        blocks = [torch.empty(30 * 2**20, dtype=torch.uint8, device="cuda") for _ in range(30)]
        del blocks[::2]
    """)
    assert cramped_notebook.run("torch.empty(200 * 2**20, dtype=torch.uint8, device='cuda')").status == "error"
    assert cramped_notebook.report()["out_of_memory"]["cause"] == "fragmentation"


def test_a_device_that_live_tensors_fill_is_not_fragmented(cramped_notebook):
    cramped_notebook.ok('blocks = [torch.empty(30 * 2**20, dtype=torch.uint8, device="cuda") for _ in range(30)]')
    assert cramped_notebook.run("torch.empty(200 * 2**20, dtype=torch.uint8, device='cuda')").status == "error"
    report = cramped_notebook.report()
    assert report["cell"]["status"] == "oom" and "fragmentation" not in [it["rule"] for it in report["findings"]]
