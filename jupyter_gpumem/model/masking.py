"""Masks what could be private in code, reference paths and file names, before they leave their own cell.

The text is often a fragment or has magics, so it is not parsed. What is not known to be harmless is masked.
"""

from __future__ import annotations

import os
import re
from collections.abc import Container, Iterable, Iterator, Mapping
from pathlib import Path

MASK = "…"

# Words that torch's and our own calls take. Any other string stays only as a key.
_WORDS = """
    all any auto batchmean cpu cuda mps xpu meta mean sum max min none pt np tf train test val valid eval loss logits
    params state model r w a rb wb bool int float half double float16 float32 float64 bfloat16 int8 int16 int32 int64
    uint8 utf-8 longest max_length right left PYTORCH_CUDA_ALLOC_CONF expandable_segments:True
    adafactor adamw_bnb_8bit adamw_torch_fused all-linear category offloaded sdpa eager ignore 16-mixed bf16-mixed
    inf -inf donot_use_mm_for_euclid_dist nf4
"""
_COMMON = frozenset(_WORDS.split())
_HARMLESS = re.compile(r"(?:cuda|xpu):\d\d?|(?:[\s.,:;|/*=#…-]|\\[nt]){0,4}")
_BATCH_FLAG = r"(?:--[a-z_-]{0,20}(?:batch|bs)(?:[_-]?size)?|-bs?)"  # an edit of its number must be readable
_BATCH_OPTION = re.compile(rf"(?<!\S){_BATCH_FLAG}[= ]\d{{1,6}}(?!\S)")
_PLAIN_KEY = re.compile(
    r"(?=.{1,24}\Z)_?(?:[A-Z]?[a-z]{1,14}|[A-Z]{1,8})\d{0,2}(?:[_/](?:[a-z]{1,14}|[A-Z]{1,8})?\d{0,2})*"
)
_PYTHON_MAGICS = r"(?:gpumem|time|timeit|capture|prun|debug|(?:re|un)?load_ext|matplotlib|autoreload)\b"
_OTHER_CELL_MAGIC = re.compile(rf"\A(\s*(?:%%{_PYTHON_MAGICS}.*\s*)*%%(?!{_PYTHON_MAGICS})\w*)((?s:.*))")
_AUTOMAGICS = r"(?:pip|conda|cd|ls|cat|cp|mv|rm|mkdir|env|set_env|export|run|store|sx|system)(?=[ \t]+[^\s=(\[,+*])"
# A token without quotes is known by its issuer's prefix, by the name that it is given, or by its letters.
_ISSUED = (
    r"\b(?:(?:hf|gh[opsur]|github_pat|gsk|r8|npm|KGAT|[sr]k_live|[sr]k_test)_(?=[A-Za-z0-9]{16})"
    r"|(?:sk|pplx|nvapi|glpat|xai|xox[a-z]|pypi|tvly)-(?=[\w-]{16})|(?:AKIA|ASIA|AIza|eyJ)(?=[\w-]{16}))[\w.-]+"
)
_SECRET_NAME = (
    r"(?:(?i:\w{0,40}?(?:password|passwd|pwd|secret|(?:api|access|secret|private|license)_?key"
    r"|(?:api|access|auth|bearer|bot|github|hf|hub)_?token)|token)|[A-Z0-9_]{0,40}?(?:TOKEN|KEY|PASS))"
)
_PIECE = re.compile(
    rf"(?P<command>^[ \t]*(?:[\w., ]+=[ \t]*)?(?:!+|%(?!%|[ \t]|{_PYTHON_MAGICS})(?=\w)|{_AUTOMAGICS}|[,;/](?=\w+ ))"
    r"(?:(?<=[!%])[a-z_-]{0,20}(?!\S))?)(?P<arguments>(?:\\\r?\n|.)*)"
    r"|(?P<comment>#.*)"
    r"""|(?P<quote>\"\"\"|\'\'\')(?P<long>(?s:\\.|.)*?)(?:(?P=quote)|\Z)"""
    r"""|(?P<mark>["'])(?P<short>(?:\\\r?\n|\\.|.)*?)(?:(?P=mark)|$)"""
    rf"|(?P<setting>\b(?=\w+[ \t]*[=:]){_SECRET_NAME}[ \t]*(?:=(?!=)|:(?=[ \t]*[^\s=,)]+[ \t]*$))[ \t]*)"
    r"""(?!(?:None|True|False)\b)(?P<value>[^\s,()\[\]{}'"]{4,})(?![^\s,)])"""
    rf"|(?P<word>{_ISSUED}|(?<=://)[^\s'\"]+|\b(?=\w{{20}})(?:[^\W\d]*\d){{4}}\w*|\b\d{{9,}}\b)"
    r"|(?P<long_name>\b\w{20,})",
    re.MULTILINE,
)
_HIDDEN = ("arguments", "comment", "long", "short", "value", "word", "long_name")
_HUMP = re.compile(r"[A-Z][a-z]+|[a-z]+|[A-Z]+(?![a-z])|\d+")
_RANDOM_HUMP_CHARS = 3  # on average: random letters have about 2.2, and `AutoModelForCausalLM` has 4
_IN_MESSAGE = re.compile(r"""(?<!\w)(?P<mark>["'])(?P<quoted>.*?)(?:(?P=mark)(?!\w)|$)|[^\s"'(),\[\]{}<>`]+""")
_PROSE = re.compile(
    r"(?:[A-Z]?[a-z]{1,15}(?:-[a-z]{1,12})?|[a-z]{1,5}\d{1,2}|[A-Z]{1,5}|-?\d{1,8}(?:[.x]\d{1,8}){0,4}|\W{1,3})[.:;!?]*"
)
_KEY = re.compile(r"""(?<=[\w\])])(?<!\bOut)\[(?:'((?:[^'\\]|\\.)*)'|"((?:[^"\\]|\\.)*)"|(-?\d{4,}))\]""")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_IGNORE = re.compile(r"#\s*gpumem:\s*ignore\s*")


def masked_code(code: str) -> str:
    """Line for line the same code, without its comments, shell arguments and all but the plainest strings."""
    code = code.replace("\r\n", "\n")
    if other := _OTHER_CELL_MAGIC.match(code):
        return escaped(other[1]) + _blanked(other[2], " ")
    return escaped(_PIECE.sub(_masked_piece, code))


def masked_line(line: str) -> str:
    """For a line without those around it. One with triple quotes may begin inside a string."""
    indent = line[: len(line) - len(line.lstrip(" \t"))]
    return indent + MASK if '"' * 3 in line or "'" * 3 in line else masked_code(line)


def masked_sentence(text: str, typed_keys: Container[str]) -> str:
    """A key in a path may be data, such as a person's name. Only those among `typed_keys` stay."""

    def masked_subscript(subscript: re.Match[str]) -> str:
        key = _key(subscript)
        return subscript[0] if key in typed_keys or key in _COMMON else f"[{MASK}]"

    text = _KEY.sub(masked_subscript, text)
    return escaped(re.sub("`([^`]+)`", lambda code: f"`{masked_code(code[1])}`", text))


def keys_in(text: str) -> Iterator[str]:
    return map(_key, _KEY.finditer(text))


def is_plain_key(key: str) -> bool:
    return bool(_PLAIN_KEY.fullmatch(key))


def masked_message(message: str, cells: Iterable[str], environment: Mapping[str, str]) -> str:
    """Of an error's text, only plain words, short numbers, and the names and keys that the masked cells show."""
    shown: set[str] = set(_COMMON)
    hidden = {value for name, value in environment.items() if re.fullmatch(_SECRET_NAME, name)}
    for code in cells:
        shown.update(re.findall(r"\w+", masked_code(code)))
        hidden.update(_hidden_texts(code))
    for text in sorted((text for text in hidden if len(text) > 3), key=len, reverse=True):
        message = message.replace(text, MASK)

    def masked(piece: re.Match[str]) -> str:
        if piece["mark"]:
            is_shown = shown.issuperset(piece["quoted"].split(".")) and not message.startswith("name ")  # a NameError's
            return piece[0] if is_shown else piece["mark"] + MASK + piece["mark"]
        is_name = shown.issuperset(piece[0].rstrip(".:;!?").split("."))
        return piece[0] if is_name or _PROSE.fullmatch(piece[0]) else MASK

    return escaped(_IN_MESSAGE.sub(masked, message))


def _hidden_texts(code: str) -> Iterator[str]:
    """What `masked_code` hides, and the unusual words of that."""
    for piece in _PIECE.finditer(code):
        if _masked_piece(piece) != piece[0]:
            for text in filter(None, piece.group(*_HIDDEN)):
                yield text
                yield from (word for word in re.split(r"\\.|[^\w@.-]", text) if not is_plain_key(word))


def short_path(file: str | os.PathLike[str]) -> str:
    """From the working folder or the home folder, or else only its name. A whole path often names its owner."""
    path, home = Path(file), Path(os.path.expanduser("~"))
    if not path.is_absolute():
        return escaped(str(path))
    try:
        here = Path.cwd()
    except OSError:  # it has been deleted
        here = home
    if path.is_relative_to(here) and here not in home.parents:
        return escaped(str(path.relative_to(here)))
    if path.is_relative_to(home):
        return escaped(str("~" / path.relative_to(home)))
    return escaped(str(Path(MASK, path.name)))


def escaped(text: str) -> str:
    """With control characters spelled out, so that no terminal obeys them."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def _key(match: re.Match[str]) -> str:
    return match[1] or match[2] or match[3] or ""


def _masked_piece(piece: re.Match[str]) -> str:
    if piece["command"] is not None:
        return piece["command"] + _blanked(piece["arguments"], " ")
    if piece["comment"]:
        return piece[0] if _IGNORE.fullmatch(piece[0]) else f"# {MASK}"
    if piece["quote"]:
        return piece["quote"] + _blanked(piece["long"]) + piece["quote"]
    if piece["word"]:
        return MASK
    if piece["setting"]:
        return piece["setting"] + MASK
    if name := piece["long_name"]:
        return MASK if any(map(_looks_random, name.split("_"))) else name
    return _masked_string(piece)


def _masked_string(piece: re.Match[str]) -> str:
    """For a string in single or double quotes, and not in triple ones."""
    text, quote = piece["short"], piece["mark"]
    if text in _COMMON or _HARMLESS.fullmatch(text) or (_PLAIN_KEY.fullmatch(text) and _is_key(piece)):
        return piece[0]
    if re.fullmatch(_BATCH_FLAG, text) or _follows_batch_flag(piece):
        return piece[0]
    if "\n" not in text and (option := _BATCH_OPTION.search(text)):
        before = f"{MASK} " if option.start() > 0 else ""
        after = f" {MASK}" if option.end() < len(text) else ""
        return quote + before + option[0] + after + quote
    return quote + _blanked(text) + quote


def _follows_batch_flag(string: re.Match[str]) -> bool:
    """As in `["--batch-size", "64"]`."""
    before = _text_before(string)
    return bool(re.fullmatch(r"\d{1,6}", string["short"]) and re.search(rf"""["']{_BATCH_FLAG}["'],\s*\Z""", before))


def _text_before(match: re.Match[str]) -> str:
    return match.string[max(0, match.start() - 80) : match.start()]


def _looks_random(letters: str) -> bool:
    return len(letters) >= 20 and len(letters) < _RANDOM_HUMP_CHARS * len(_HUMP.findall(letters))


def _is_key(string: re.Match[str]) -> bool:
    """In a subscript, or before a dict's colon."""
    before = _text_before(string)
    after = string.string[string.end() :][:1]
    if after == "]":
        return bool(re.search(r"[\w\])]\[\Z", before)) and not re.search(r"\b(in|return|else|and|or|yield)\[\Z", before)
    return after == ":" and before.rstrip().endswith(("{", ","))


def _blanked(text: str, lead: str = "") -> str:
    first, *rest = (MASK if line.strip() else "" for line in text.split("\n"))
    return "\n".join([first and lead + first, *rest])
