import re

import pytest

SETUP = """%config GpuMem.ram_limit = "4GiB"
from collections import deque
import numpy as np, torch
def frame(): return np.ones((4, 128, 128), "uint8")"""
RING = """class Replay:
    def __init__(self, capacity):
        self.capacity = capacity
        self.states = {zeros}((capacity, 4, 128, 128), dtype={library}.uint8)
        self.following = {zeros}((capacity, 4, 128, 128), dtype={library}.uint8)
    def add(self, at):
        self.states[at % self.capacity] = self.following[at % self.capacity] = at % 7
memory = Replay(50_000)  # <-"""


@pytest.mark.parametrize(
    ("made", "add", "item_kib"),
    [
        ("memory = deque(maxlen=1_000_000)  # <-", "memory.append((frame(), 0.5))", 64),
        ("SIZE = int(1e6)  # <-\nmemory = deque([], SIZE)", "memory.append(frame())", 64),
        (RING.format(zeros="np.zeros", library="np"), "memory.add(step)", 128),
        (RING.format(zeros="torch.empty", library="torch"), "memory.add(step)", 128),
    ],
    ids=["deque", "computed capacity", "numpy ring", "torch ring"],
)
def test_a_short_trial_shows_the_full_size_and_the_step_at_which_memory_ends(notebook, made, add, item_kib):
    played = notebook.play(SETUP, made, f"for step in range(600):\n    {add}")
    finding, at = played.first, played.first["location"]
    assert (finding["rule"], finding["severity"]) == ("oversized-buffer", "warning")
    assert (at["execution_count"], at["line"]) in played.marked and finding["holder"].startswith("memory")
    last = int(re.search(r"at about \w+ ([\d,]+)", finding["why"])[1].replace(",", ""))
    room = 4 * 2**30 - played.first_report["memory"]["ram"]["after"]
    assert last == pytest.approx(room / (item_kib * 1024), rel=0.06)
    assert finding["fixes"][0]["keeps_results"] is False
    kept = "[it[0] for it in memory]" if "deque" in made else "memory.states[:600]"
    before = notebook.value(f"_fingerprint({kept})")
    assert finding["fixes"][0]["edits"] and notebook.play_fixed(played, finding["fixes"][0]).warnings == []
    assert notebook.value(f"_fingerprint({kept})") == before  # until it is full


@pytest.mark.parametrize(
    ("made", "add", "obstacle"),
    [
        ("N = 10**6\nmemory = deque(maxlen=N)", "memory.append((frame(), step / N))", "line 2 of cell [4] uses"),
        ("N = 100_000\nmemory = np.zeros((N, 4, 128, 128), 'u1')", "memory[step] = 1", "starts over"),
        ("memory = np.zeros((100_000, 4, 128, 128), 'u1')", "memory[step % 100_000] = 1", "starts over"),
    ],
)
def test_a_number_that_is_more_than_a_capacity_is_not_lowered(notebook, made, add, obstacle):
    fix = notebook.play(SETUP, made, f"for step in range(600):\n    {add}").first["fixes"][0]
    assert not fix["edits"] and obstacle in fix["remark"]


@pytest.mark.parametrize(
    "cell",
    [
        "memory = deque(maxlen=20_000)\nfor step in range(600):\n    memory.append(frame())",
        "same = np.ones(2**23)\nmemory = deque(maxlen=10**6)\nfor step in range(600):\n    memory.append((same, step))",
        "data = np.ones((600, 2**14))\nmemory = deque(maxlen=10**6)\nfor row in data:\n    memory.append(row)",
        "table = np.zeros((2**20, 2**10))\nother = np.ones(2**23)",
    ],
    ids=["fits", "one shared item", "views", "never filled"],
)
def test_a_buffer_that_fits_or_is_not_being_filled_is_quiet(notebook, cell):
    assert notebook.play(SETUP, cell).warnings == []
