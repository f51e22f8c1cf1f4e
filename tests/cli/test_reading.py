import json
import sys

import pytest

from jupyter_gpumem.cli import main as command
from jupyter_gpumem.cli.reading import read_notebook
from tests.cli.forms import CLEAN, SOURCES, edited, percent, version_3

FORMS = {
    "clean.ipynb": CLEAN.encode(),
    "bom.ipynb": CLEAN.encode("utf-8-sig"),
    "powershell.ipynb": CLEAN.encode("utf-16"),
    "crlf.ipynb": edited(newline="\r\n").encode(),
    "version 3.ipynb": version_3().encode(),
    "Résumé (1).IPYNB": CLEAN.encode(),
    "no metadata.ipynb": json.dumps({"cells": json.loads(CLEAN)["cells"]}).encode(),
    "percent.py": percent().encode(),
    "percent bom crlf.py": percent().replace("\n", "\r\n").encode("utf-8-sig"),
    "powershell.py": percent().replace("\n", "\r\n").encode("utf-16"),
    "broken outputs.ipynb": CLEAN.replace('"outputs": []', '"outputs": [5, null]').encode(),
    "latin.py": ("# -*- coding: latin-1 -*-\n" + percent()).encode("latin-1"),
}
BROKEN = {
    "empty.ipynb": (b"", "it is empty"),
    "cut.ipynb": (CLEAN.encode()[:400], "cut off"),
    "comma.ipynb": (CLEAN.replace('"blank",', '"blank"').encode(), "not valid JSON at line 27"),
    "conflict.ipynb": (CLEAN.replace(' "cells": [\n', ' "cells": [\n<<<<<<< HEAD\n').encode(), "conflict at line 3"),
    "page.ipynb": (b"\n<!DOCTYPE html><html>", "web page"),
    "pointer.ipynb": (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
    "binary.ipynb": (b"PK\x03\x04\xff\xfe\x80", "not UTF-8"),
    "list.ipynb": (b"[1, 2]", "not a notebook"),
    "deep.ipynb": (b"[" * 200_000, "nested too deeply"),
    "future.ipynb": (CLEAN.replace('"nbformat": 4', '"nbformat": 9').encode(), "nbformat 9"),
    "sourceless.ipynb": (b'{"cells": [{"cell_type": "code"}]}', "has no 'source'"),
    "numbers.ipynb": (b'{"cells": [{"cell_type": "code", "source": 5}]}', "do not have the form"),
    "r.ipynb": (CLEAN.replace('"python"', '"R"').encode(), "'R', not Python"),
    "windows.py": (percent().encode("cp1252"), "not UTF-8"),
    "unclosed.py": (b'# %%\nx = 1\n"""Notes\n\n# %%\n' + b"print('a\\t')\n" * 30, "starts at line 3 is never closed"),
    "emoji.ipynb": (b'{"cells": [{"cell_type": "code", "source": "x\\n# \\ud83d"}]}', "line 2 has half of an emoji"),
    "header.py": (b"# ---\n# jupyter:\n#   jupytext: [\n# ---\n# %%\npass", "cannot read its header"),
    "tags.py": (b"# %% tags=[skip-execution]\npass", "double quotes"),
    "prose.py": (b"# %% [markdown]\n# Only words\n", "no code to run"),
    "table.csv": (b"a,b", "neither an .ipynb nor a .py"),
    "missing.ipynb": (None, "no such file"),
}


def refusal(capsys, *arguments):
    with pytest.raises(SystemExit) as ending:
        command.main(["run", *map(str, arguments)])
    output = capsys.readouterr()
    assert (ending.value.code, output.out, output.err.count("\n")) == (2, "", 1)
    return output.err


@pytest.fixture
def clean(tmp_path):
    (tmp_path / "clean.ipynb").write_text(CLEAN, encoding="utf-8")
    return tmp_path / "clean.ipynb"


@pytest.mark.parametrize("name", FORMS)
def test_each_form_has_the_same_cells(tmp_path, name):
    (tmp_path / name).write_bytes(FORMS[name])
    assert [it.source for it in read_notebook(tmp_path / name).cells] == SOURCES


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_gets_one_line_that_names_it(tmp_path, capsys, name):
    data, cause = BROKEN[name]
    if data is not None:
        (tmp_path / name).write_bytes(data)
    line = refusal(capsys, tmp_path / name)
    assert name in line and cause in line


def test_bad_options_are_refused_before_anything_runs(clean, capsys):
    folder = clean.parent
    (folder / "link.json").symlink_to(clean)
    assert "Did you mean '8GiB'" in refusal(capsys, clean, "--max-peak", "8GiBs")
    assert "not a number of seconds" in refusal(capsys, clean, "--max-wait", "soon")
    assert "there is no folder" in refusal(capsys, clean, "--json", folder / "absent" / "out.json")
    assert "not a regular file" in refusal(capsys, clean, "--html", folder)
    assert "names a notebook" in refusal(capsys, clean, "--json", folder / "link.json")
    assert "both name" in refusal(capsys, clean, "--json", folder / "out", "--html", folder / "out")
    assert clean.read_text(encoding="utf-8") == CLEAN


def test_without_nbclient_it_says_what_to_install(clean, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "nbclient", None)
    assert 'needs nbclient: pip install "jupyter-gpumem[cli]"' in refusal(capsys, clean)


def read_script(folder, text):
    (folder / "script.py").write_text(text, encoding="utf-8")
    notebook = read_notebook(folder / "script.py")
    return [(it.source, it.tags) for it in notebook.cells], notebook.kernel


def test_without_jupytext_a_notebook_is_read_and_a_script_says_what_to_install(clean, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "jupytext", None)
    assert [it.source for it in read_notebook(clean).cells] == SOURCES
    clean.with_suffix(".py").write_text("pass")
    assert 'needs jupytext: pip install "jupyter-gpumem[cli]"' in refusal(capsys, clean.with_suffix(".py"))


def test_a_script_with_no_cell_marks_runs_as_it_is(tmp_path):
    text = '''\
#!/usr/bin/env python

# !rm data.csv
# %time is what we save
# cat and dog pictures


def f():

    return """
# %%
# %gpumem
"""
# In[1]:
# +
# %config GpuMem.warn_above = "1GiB"'''
    assert read_script(tmp_path, text) == ([(text.replace("# %config", "%config"), ())], None)


@pytest.mark.parametrize(
    "source", ["text = 'a\u2028b\x0cc'", "def f():\n    a = 1\n    # %%%%%%%% part 2\n    # In[2]:\n    return a"]
)
def test_only_a_cell_mark_splits_a_cell(tmp_path, source):
    assert read_script(tmp_path, percent(source))[0] == [(source, ())]


def test_a_jupytext_file_gets_its_magics_kernel_and_tags_back(tmp_path):
    cells, kernel = read_script(
        tmp_path,
        '''\
# ---
# jupyter:
#   jupytext:
#     formats: py:percent
#   kernelspec:
#     display_name: Research
#     name: research-3.11
# ---

# %% A title tags=["raises-exception"]
# %%time
# %autoreload 2
# it's 100% prose
text = """
# %%
# %pwd
"""

#%% [raw]
# not code

# %% magic_args="-s one" language="bash"
# echo $1
''',
    )
    assert kernel == "research-3.11"
    assert cells == [
        ('%%time\n%autoreload 2\n# it\'s 100% prose\ntext = """\n# %%\n# %pwd\n"""', ("raises-exception",)),
        ("%%bash -s one\necho $1", ()),
    ]


def test_in_another_script_a_comment_stays_a_comment(tmp_path):
    cells, _ = read_script(
        tmp_path, "import os\n# %%\n# !rm data.csv\n# %d is the count\n# %config GpuMem.guard = True\n"
    )
    assert [it for it, _ in cells] == ["import os", "# !rm data.csv\n# %d is the count\n%config GpuMem.guard = True"]


ONE_STATEMENT = {
    "an indented mark": "if False:\n    print(1)\n    #%% wipe\n    wipe()",
    "a mark at the margin": "if False:\n    print(1)\n# %% wipe\n\n# all of it\n    wipe()",
    "at the start of a block": "if __name__ == '__main__':\n    # %%\n    main()",
    "two marks in a function": "def f():\n    a = 1\n    # %% [markdown]\n    # Words\n    # %%\n    return a",
    "in a try": "try:\n    a()\n# %%\n    b()\n# %%\nexcept OSError:\n    pass",
    "before else": "if a:\n    b()\n#%%\nelse:\n    c()",
    "in brackets": "sizes = [\n1,\n# %% large\n2,\n# %% larger\n]",
    "after a decorator": "@cache\n# %%\ndef f(): pass",
    "in a string": "text = '''\n# %%\n'''",
    "beside a magic": "for name in names:\n    !echo {name} (\n    #%%\n    wipe(name)",
    "with tabs": "while False:\n\tpass\n\t#%%\n\twipe()",
}


@pytest.mark.parametrize("header", ["", "# ---\n# jupyter:\n#   jupytext:\n#     formats: py:percent\n# ---\n\n"])
@pytest.mark.parametrize("name", ONE_STATEMENT)
def test_a_mark_inside_a_statement_starts_no_cell(tmp_path, name, header):
    cells, _ = read_script(tmp_path, header + percent("a = 1", ONE_STATEMENT[name], "b = 2"))
    assert [source for source, _ in cells] == ["a = 1", ONE_STATEMENT[name], "b = 2"]


def test_a_script_whose_marks_are_all_in_a_block_is_one_cell(tmp_path):
    assert read_script(tmp_path, ONE_STATEMENT["an indented mark"])[0] == [(ONE_STATEMENT["an indented mark"], ())]


def test_a_mark_between_statements_starts_a_cell(tmp_path):
    text = 'if a:\n    b()\n    # %%\nc()\n# %%\n    d()\n# %% tags=["skip-execution"]\ne(\n# %%\nf()\n'
    assert [source for source, _ in read_script(tmp_path, text)[0]] == ["if a:\n    b()", "c()", "    d()", "f()"]


def test_tags_inside_a_block_are_refused(tmp_path, capsys):
    (tmp_path / "it.py").write_text('if a:\n    b()\n    # %% tags=["skip-execution"]\n    wipe()')
    assert "line 3 has tags, but is inside a statement" in refusal(capsys, tmp_path / "it.py")
