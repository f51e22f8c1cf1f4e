import string

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jupyter_gpumem.model.masking import masked_code, masked_line, masked_message, masked_sentence, short_path
from jupyter_gpumem.model.report import Cell
from jupyter_gpumem.model.sharing import cell_title, title_of
from tests.support.secrets import PLACES, UNQUOTED

READABLE = [
    'scores.append(out["logits"].to("cuda:1").mean())',
    "log = {'train/loss': 0, 'input_ids': x, 'fc1': y}",
    "loss = F.cross_entropy(out, y, reduction='sum') % 2 + a_very_long_name_of_a_variable_2",
    "features.append(tokens[:, 0])  # gpumem: ignore",
    "%time fit(1_000_000)",
    "%%gpumem\n%%time\nrun = cat(parts)",
    "print(', '.join(words), end='\\n')",
    "model = AutoModelForSequenceClassification.from_pretrained(hf_hub_download(name), token=True)",
    "tokenizer.pad_token = tokenizer.eos_token; token = tokens[0]; password = getpass()",
    "for token in tokens: PAD_TOKEN = 0",
    'parse(["--batch-size", "64", "--bs=8"])',
]
MASKED = {
    "HF_TOKEN=hf_MadeUpWithNoDigitsAtAllInThisTokenXyz": "HF_TOKEN=…",
    "login(hf_MadeUpWithNoDigitsAtAllInThisTokenXyz)": "login(…)",
    "client = OpenAI(sk-proj-made-up-and-of-no-use)": "client = OpenAI(…)",
    "use(qWzRtYpLkJhGfDsAmNbVcXzQ)": "use(…)",
    "connect(user=me, db_password = swordfish)": "connect(user=me, db_password = …)",
    "api_key: swordfish": "api_key: …",
    "git clone https://me:swordfish@example.org/it": "git clone https://…",
    "login('jane', 'swordfish')  # mine": "login('…', '…')  # …",
    'parse("--pin 1234 --batch_size 64 jane", ["--pin", "1234"])': 'parse("… --batch_size 64 …", ["…", "…"])',
    "names = ['jane']": "names = ['…']",
    'people["Jane Roe"] = f"{x} {y}"': 'people["…"] = f"…"',
    'notes = """one\n\nit\'s # two""" + x': 'notes = """…\n\n…""" + x',
    "!wget http://me:pw@host \\\n  --quiet\nx = 1": "!wget …\n…\nx = 1",
    "%env KEY=abc": "%env …",
    "%%bash\nexport KEY=abc": "%%bash\n…",
    "x = '\x1b[2J'; y\x1b[2J": "x = '…'; y\\x1b[2J",
}


@pytest.mark.parametrize("code", READABLE)
def test_plain_code_stays_readable(code):
    assert masked_code(code) == code


@pytest.mark.parametrize("code", MASKED)
def test_what_could_be_private_is_masked_and_stays_so(code):
    assert masked_code(code) == MASKED[code] == masked_code(MASKED[code])


@settings(derandomize=True, max_examples=200, deadline=None)
@given(
    st.text(string.ascii_letters + string.digits, min_size=8, max_size=40).map("x9Z".__add__),
    st.lists(st.sampled_from([*PLACES, *READABLE[:5]]), min_size=1, max_size=6),
    st.sampled_from(["\n", "\r\n"]),
)
def test_a_secret_is_masked_wherever_it_stands_and_lines_keep_their_numbers(secret, lines, ending):
    code = "\n".join(lines).replace("SECRET", secret).replace("\n", ending)
    assert secret not in masked_code(code) + title_of(code) + masked_message(f"bad value {secret!r}", [code], {})
    assert masked_code(code).count("\n") == code.count("\n")


def test_a_line_that_may_begin_inside_a_string_is_masked_whole():
    assert masked_line('  the secret""", out)') == "  …"


def test_a_key_stays_only_if_it_was_typed():
    sentence = "`log['jane']`, `log['score']`, `log[880042]`, `log[7]`, `Out[1234]` and `log['a`b\\'c']` grow"
    expected = "`log[…]`, `log['score']`, `log[…]`, `log[7]`, `Out[1234]` and `log[…]` grow"
    assert masked_sentence(sentence, {"score"}) == expected


def test_a_path_names_no_user(tmp_path, monkeypatch):
    home = tmp_path / "janeroe"
    (home / "work").mkdir(parents=True)
    monkeypatch.setenv("HOME", str(home))
    files = [home / "work" / "src" / "a.py", home / "lib" / "a.py", "/srv/janeroe/a.py"]
    monkeypatch.chdir(home / "work")
    assert list(map(short_path, files)) == ["src/a.py", "~/lib/a.py", "…/a.py"]
    monkeypatch.chdir("/")
    assert list(map(short_path, files)) == ["~/work/src/a.py", "~/lib/a.py", "…/a.py"]


@pytest.mark.parametrize("code", UNQUOTED)
def test_the_title_of_a_failed_cell_has_no_word_that_could_be_a_password(code):
    title = cell_title(Cell(1, status="error", source=code.replace("SECRET", "swordfish")))
    assert "swordfish" not in title and cell_title(Cell(1, status="error", source=title)) == title


def test_the_title_of_a_failed_cell_still_says_which_cell_it_was():
    titles = {
        "model = Net(width).cuda()": "model = Net(…",
        "trainer.train()": "trainer.train(…",
        "for x in loader:\n    pass": "for …",
        "from torch import nn": "from torch import nn",
    }
    assert {code: cell_title(Cell(1, status="error", source=code)) for code in titles} == titles


MESSAGES = {
    "name 'swordfish' is not defined": "name '…' is not defined",
    "invalid literal for int() with base 10: 'from a file'": "invalid literal for int() with base 10: '…'",
    "401 for url: https://example.org/?key=abc (Bearer Zx-81_a)": "401 for url: … (Bearer …)",
    "wrong password opensesame": "wrong password …",
    "no user jane.roe@example.org in /home/jane/users.csv": "no user … in …",
    "mat1 and mat2 shapes cannot be multiplied (32x64 and 8x1)": None,
    "No module named 'timm.layers'": None,
    "can't read 'label' of my_rows.": None,
}


@pytest.mark.parametrize("message", MESSAGES)
def test_an_errors_text_keeps_plain_words_and_what_the_cells_show(message):
    cells, environment = ["import timm.layers\nmy_rows['label']", "login(swordfish)"], {"DB_PASSWORD": "opensesame"}
    assert masked_message(message, cells, environment) == (MESSAGES[message] or message)
