"""The places in a cell at which people type a secret. Each is a whole statement that runs."""

PLACES = [
    "token = 'SECRET'",
    'token = dict(key="Bearer SECRET")',
    "token = b'\\'SECRET'",
    "token = f'{len([])}SECRET'",
    'token = """first\nSECRET\nlast"""',
    "token = ('it\\'s',\n         \"SECRET\")",
    "token = {'SECRET': 1}['SECRET']",
    "pass  # SECRET",
    "# it's SECRET",
    "%env GPUMEM_TEST_TOKEN=SECRET",
    "!true SECRET",
    "token = !true --key=SECRET",
]

# Without quotes, as pasted from a terminal or a web page. Each of these fails.
UNQUOTED = [
    "SECRET",
    "SECRET==",
    "HF_TOKEN=SECRET",
    "mine = SECRET",
    "print(SECRET)",
    "login(token=SECRET)",
    "key: SECRET",
    "wandb login SECRET",
    "huggingface-cli login --token SECRET",
    "git clone https://me:SECRET@example.org/it",
    "%time print(SECRET)",
    "%%time\nmine = SECRET",
]
