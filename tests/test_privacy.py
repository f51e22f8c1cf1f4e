"""A made-up secret, planted at random places of a notebook, stays in the cell where it was typed."""

import json
import random
import subprocess
import sys

import nbformat
import pytest

from tests.support.kernel import HONEST_RSS, Kernel, wait_until
from tests.support.secrets import PLACES, UNQUOTED

pytestmark = pytest.mark.kernel

CELLS = [
    ["%config GpuMem.warn_above = '8MiB'", "import time, numpy as np", "rows = {}"],
    ["def crop(seed):", "    image = np.ones((512, 512))", "    return image[:8, :8]"],
    [
        "person = open('people.txt').read()",
        "rows[person] = []",
        "for k in range(12):",
        "    rows[person].append(crop(k))",
    ],
]
COMMANDS = [
    "",
    "top",
    "why rows",
    "diff 2 4",
    "history",
    "panel",
    "export page.html",
    "export bare.html --no-source",
    "free",
]


def planted(seed, folder):
    """The secret, and the cells. It is also the key that the notebook reads from its data."""
    generator = random.Random(seed)
    secret = "k7" + "".join(generator.choices("abcdefXYZ123", k=generator.randrange(6, 30)))
    (folder / "people.txt").write_text(secret)
    cells = []
    for lines in map(list, CELLS):
        at = generator.randrange(len(lines))
        lines[at] += f"  # {secret}" * (not lines[at].startswith("%"))
        before, after = (generator.sample(PLACES, 2) for _ in range(2))
        cells.append("\n".join([*before, *lines, *after]).replace("SECRET", secret))
    return secret, cells


def files_with(secret, folder):
    return sorted(it.name for it in folder.rglob("*") if it.is_file() and secret.encode() in it.read_bytes())


@pytest.mark.parametrize("seed", range(4))
def test_no_output_export_or_journal_has_it(tmp_path, seed):
    secret, cells = planted(seed, tmp_path)
    env, saved = {**HONEST_RSS, "JUPYTER_GPUMEM_DIR": str(tmp_path / "journals")}, []

    def save(message):
        """All that a front end may keep: outputs, and the state of widgets."""
        if "display_data" in message["msg_type"] or "state" in message["content"].get("data", {}):
            saved.append(message["content"])

    with Kernel(env, cwd=tmp_path) as kernel:
        for cell in [*cells, *(f"%gpumem {it}" for it in COMMANDS)]:
            assert kernel.client.execute_interactive(cell, output_hook=save, timeout=300)["content"]["status"] == "ok"
        assert ".copy()" in json.dumps(saved) and "`rows[…]`" in json.dumps(saved, ensure_ascii=False)
        assert secret in kernel.ok("%gpumem fix").payload[0]["text"]
        kernel.client.execute(f"{cells[2]}\nopen('begun', 'w').close(); time.sleep(600)")
        wait_until((tmp_path / "begun").exists)
    with Kernel(env, extension=False, cwd=tmp_path) as kernel:
        notice = kernel.ok("%load_ext jupyter_gpumem")
    assert "died" in notice.shown and secret not in json.dumps([saved, notice.displays])
    assert files_with(secret, tmp_path) == ["people.txt"]


@pytest.mark.parametrize(("seed", "option"), [(4, "--force"), (5, "--no-source"), (6, "--source")])
def test_the_command_line_passes_it_on_only_when_asked(tmp_path, seed, option):
    secret, cells = planted(seed, tmp_path)
    cells.append(f"token = '{secret}'; int(token)")
    nbformat.write(nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells))), tmp_path / "work.ipynb")
    command = [sys.executable, "-m", "jupyter_gpumem", "run", "work.ipynb", "--json=r.json", "--html=r.html", option]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    log, is_asked = done.stdout + done.stderr, option == "--source"
    assert "view-pins-storage" in log and "stopped at cell [4]: ValueError" in log
    assert ("invalid literal" in log) == (option != "--no-source")
    assert (secret in log, "image[:8, :8]" in log) == (is_asked, option != "--no-source")
    assert files_with(secret, tmp_path) == ["people.txt", *["r.html", "r.json"] * is_asked, "work.ipynb"]


def test_a_password_without_quotes_stays_in_its_failed_cell(tmp_path):
    saved = []

    def save(message):
        if "display_data" in message["msg_type"] or "state" in message["content"].get("data", {}):
            saved.append(message["content"])

    with Kernel({"JUPYTER_GPUMEM_DIR": str(tmp_path / "journals")}, cwd=tmp_path) as kernel:
        for cell in [*UNQUOTED, "rows = b'x' * 2**26; print(SECRET)"]:  # the panel names a cell that has grown
            assert kernel.run(cell.replace("SECRET", "swordfish")).error
        kernel.run("%%capture\nHF_TOKEN=swordfish")  # its error is swallowed
        for command in COMMANDS:
            kernel.client.execute_interactive(f"%gpumem {command}", output_hook=save, timeout=300)
        assert "HF_TOKEN=" in json.dumps(saved) and "swordfish" not in json.dumps(saved)
        assert (tmp_path / "page.html").exists() and files_with("swordfish", tmp_path) == []


@pytest.mark.parametrize("options", [[], ["--no-source"]])
@pytest.mark.parametrize("cell", ["print(swordfish)", "raise OSError(f'no use for {open(\"key.txt\").read()}')"])
def test_an_errors_text_carries_no_secret_into_the_log(tmp_path, cell, options):
    (tmp_path / "key.txt").write_text("made-up-swordfish")
    (tmp_path / "work.py").write_text(cell)
    command = [sys.executable, "-m", "jupyter_gpumem", "run", "work.py", "--json=r.json", "--html=r.html", *options]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert "Error" in done.stderr and "line 1" in done.stderr and "swordfish" not in done.stdout + done.stderr
    assert set(files_with("swordfish", tmp_path)) <= {"key.txt", "work.py"}
