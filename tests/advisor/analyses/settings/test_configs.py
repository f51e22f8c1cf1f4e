"""The ways in which notebooks keep a batch size. Each has a look-alike 64 that must stay."""

import textwrap

import pytest

LOOP = "---\nloader = DataLoader(X, batch_size={size})\nfor x in loader:\n    model(x).sum().backward()\n"
PARSER = 'parser = argparse.ArgumentParser()\nparser.add_argument("--width", type=int, default=64)\n'
OPTION = PARSER + 'parser.add_argument("-b", "--batch-size", type=int, default=8)\n'

CONFIGS = {
    "a global": ("WIDTH, N = 64, <<64|16>>", "N"),
    "set twice": ("N = 64\n---\nN = <<64|16>>", "N"),
    "by a condition": ("N = <<64|16>> if torch.rand(1) < 2 else 8", "N"),
    "in a branch": ("if len(X) > 1:\n    N = <<64|16>>\nelse:\n    N = 8", "N"),
    "for each device": ("N = <<32|8>> * (torch.cuda.device_count() * 0 + 2)", "N"),
    "multiplied later": ("N = <<32|8>>\ndevices = 2\nN *= devices", "N"),
    "doubled": ("N = <<32|8>>", "N * 2"),
    "no whole multiple": ("N = 21", "<<N * 3|16>>"),
    "divided": ("total, accumulation = <<256|64>>, 4\nN = total // accumulation", "N"),
    "halved": ("total = <<128|32>>", "int(total / 2)"),
    "a power": ("N = <<2 ** 6|16>>", "N"),
    "at most the data": ("N = <<64|16>>", "min(N, len(X))"),
    "all the data": ("N = <<len(X)|16>>", "N"),
    "a class": ("class CFG:\n    width = 64\n    rows = <<64|16>>", "CFG.rows"),
    "a class that is set later": ("class CFG:\n    rows = 64\n---\nCFG.rows = <<64|16>>", "CFG.rows"),
    "a subclass": ("class Base:\n    rows = <<64|16>>\nclass CFG(Base):\n    width = 64\nc = CFG()", "c.rows"),
    "an object": (
        "class C:\n    def __init__(self):\n        self.width, self.rows = 64, <<64|16>>\nc = C()",
        "c.rows",
    ),
    "a dataclass": ("@dataclasses.dataclass\nclass C:\n    w: int = 64\n    rows: int = <<64|16>>\nc = C()", "c.rows"),
    "a dataclass's argument": ("@dataclasses.dataclass\nclass C:\n    rows: int = 64\nc = C(<<64|16>>)", "c.rows"),
    "nested dataclasses": (
        """
        @dataclasses.dataclass
        class Data:
            rows: int = dataclasses.field(default=<<64|16>>)
        @dataclasses.dataclass
        class C:
            data: Data = dataclasses.field(default_factory=Data)
        c = C()
        """,
        "c.data.rows",
    ),
    "a replaced dataclass": (
        "@dataclasses.dataclass\nclass C:\n    rows: int = 64\nc = dataclasses.replace(C(), rows=<<64|16>>)",
        "c.rows",
    ),
    "nested dicts": ('c = {"model": {"n": 64}, "data": {"n": <<64|16>>}}', 'c["data"]["n"]'),
    "merged dicts": ('a = {"width": 64, "n": <<64|16>>}\nc = {**a, "depth": 64}', 'c["n"]'),
    "an updated dict": ("c = dict(n=64, width=64)\nc.update(n=<<64|16>>)", 'c["n"]'),
    "a copied dict": ("a = dict(n=<<64|16>>, width=64)\nc = dict(a, depth=64)", 'c["n"]'),
    "get": ("c = dict(n=<<64|16>>)", 'c.get("n", 64)'),
    "the default of get": ("c = dict(width=64)", 'c.get("n", <<64|16>>)'),
    "a namespace": ("c = types.SimpleNamespace(width=64, n=<<64|16>>)", "c.n"),
    "a namespace of a dict": ('a = {"n": <<64|16>>, "width": 64}\nc = argparse.Namespace(**a)', "c.n"),
    "a dict with attributes": (
        'class Easy(dict):\n    __getattr__ = dict.get\nc = Easy({"n": <<64|16>>, "width": 64})',
        "c.n",
    ),
    "setattr": (
        """
        class C:
            def __init__(self, **given):
                for key, value in given.items():
                    setattr(self, key, value)
        c = C(n=<<64|16>>, width=64)
        """,
        "c.n",
    ),
    "a named tuple": (
        "import collections\nC = collections.namedtuple('C', 'width n')\nc = C(width=64, n=<<64|16>>)",
        "c.n",
    ),
    "filled in by a function": (
        """
        def config():
            c = types.SimpleNamespace()
            c.data = data = argparse.Namespace()
            c.width, data.n = 64, <<64|16>>
            return c
        """,
        "config().data.n",
    ),
    "a property": (
        "class C:\n    each = <<32|8>>\n    @property\n    def n(self):\n        return self.each * 2",
        "C().n",
    ),
    "a class as a dict": ("class C:\n    width, n = 64, <<64|16>>\nc = dict(vars(C))", 'c["n"]'),
    "the environment": ("import os\nN = int(<<os.environ.get('ROWS_IN_A_BATCH', 64)|16>>)", "N"),
    "another loader's": ("first = DataLoader(X, batch_size=<<64|16>>)", "first.batch_size"),
    "a function's result": ('def config():\n    return {"n": <<64|16>>, "width": 64}\nc = config()', 'c["n"]'),
    "a parser's default": (
        PARSER + 'parser.add_argument("--n", type=int, default=<<64|16>>)\nc = parser.parse_args(args=[])',
        "c.n",
    ),
    "known arguments": (
        PARSER + 'parser.add_argument_group().add_argument("-n", dest="rows", default=<<64|16>>)\n'
        "c, _ = parser.parse_known_args()",
        "c.rows",
    ),
    "a parser's dict": (
        PARSER + 'parser.add_argument("--n", default=<<64|16>>)\nc = vars(parser.parse_known_args()[0])',
        'c["n"]',
    ),
    "words": (OPTION + 'c = parser.parse_args(["--width", "64", "-b", "<<64|16>>"])', "c.batch_size"),
    "a word with =": (OPTION + 'c = parser.parse_args(["--batch-size=<<64|16>>"])', "c.batch_size"),
    "split words": (OPTION + 'c = parser.parse_args("--width 64 --batch-size <<64|16>>".split())', "c.batch_size"),
    "argv": (OPTION + 'sys.argv = ["x", "-b", "<<64|16>>"]\nc = parser.parse_args()', "c.batch_size"),
    "a word from a number": (OPTION + 'N = <<64|16>>\nc = parser.parse_args(["-b", str(N)])', "c.batch_size"),
    "set after parsing": (OPTION + "c = parser.parse_args([])\nc.batch_size = <<64|16>>", "c.batch_size"),
    "from a file": ("""c = json.loads('{"data": {"n": 64}}')<<|\nc["data"]["n"] = 16>>""", 'c["data"]["n"]'),
    "from somewhere else": (
        """c = types.MappingProxyType(eval('{"n": 64}'))\nsteps = len(X) // <<c["n"]|16>>""",
        '<<c["n"]|16>>',
    ),
    "drawn by a search": ("N = <<|min(>>random.choice([64])<<|, 16)>>", "N"),
    "changed out of sight": ("N = 8\nexec('N = 64')", "<<N|16>>"),
    "also a layer's width": ("N = 64\nhead = nn.Linear(N, 1)", "<<N|16>>"),
}


@pytest.mark.parametrize("name", CONFIGS)
def test_the_number_is_edited_where_it_is_written(styles, name):
    config, size = CONFIGS[name]
    assert sum(styles.check(textwrap.dedent(config).strip() + "\n" + LOOP.format(size=size))) == 200


ENGINE = """
    import argparse, torch
    def get_args(words):
        parser = argparse.ArgumentParser()
        parser.add_argument("--batch-size", type=int, default={default})
        return parser.parse_args(words)
    def train(model, rows, size=64):
        for x in torch.utils.data.DataLoader(rows, size):
            model(x).sum().backward()
    def main(model, rows, args):
        train(model, rows, args.batch_size)
"""


@pytest.mark.parametrize(
    ("call", "default"),
    [
        ('engine.main(model, X, engine.get_args(["--batch-size", "<<64|16>>"]))', "64"),
        ("engine.main(model, X, engine.get_args([]))", "<<64|16>>"),
        ("engine.train(model, X<<|, size=16>>)", "64"),
    ],
)
def test_a_file_is_edited_only_if_no_cell_has_the_number(styles, call, default):
    cells = f"import engine\ndigits = DataLoader(X, batch_size=64)\n---\n{call}"
    assert sum(styles.check(cells, engine=ENGINE.format(default=default))) == 200
