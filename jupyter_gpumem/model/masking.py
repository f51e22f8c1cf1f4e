"""Masks what could be private in code, reference paths and file names, before they leave their own cell.

The text is often a fragment or has magics, so it is not parsed. What is not known to be harmless is masked.
"""

from __future__ import annotations

import os
import re
from collections.abc import Container, Iterator
from pathlib import Path

MASK = "…"

# Words that torch's and our own calls take. Any other string stays only as a key.
_WORDS = """
    all any auto batchmean cpu cuda mps xpu meta mean sum max min none pt np tf train test val valid eval loss logits
    params state model r w a rb wb bool int float half double float16 float32 float64 bfloat16 int8 int16 int32 int64
    uint8 utf-8 longest max_length right left PYTORCH_CUDA_ALLOC_CONF expandable_segments:True
    adafactor adamw_bnb_8bit adamw_torch_fused all-linear category offloaded sdpa eager ignore 16-mixed bf16-mixed
"""
_COMMON = frozenset(_WORDS.split())
_HARMLESS = re.compile(r"(?:cuda|xpu):\d\d?|(?:[\s.,:;|/*=#…-]|\\[nt]){0,4}")
_PLAIN_KEY = re.compile(
    r"(?=.{1,24}\Z)_?(?:[A-Z]?[a-z]{1,14}|[A-Z]{1,8})\d{0,2}(?:[_/](?:[a-z]{1,14}|[A-Z]{1,8})?\d{0,2})*"
)
_PYTHON_MAGICS = r"(?:gpumem|time|timeit|capture|prun|debug|(?:re|un)?load_ext|matplotlib|autoreload)\b"
_OTHER_CELL_MAGIC = re.compile(rf"\A(\s*(?:%%{_PYTHON_MAGICS}.*\s*)*%%(?!{_PYTHON_MAGICS})\w*)((?s:.*))")
_AUTOMAGICS = r"(?:pip|conda|cd|ls|cat|cp|mv|rm|mkdir|env|set_env|export|run|store|sx|system)(?=[ \t]+[^\s=(\[,+*])"
_PIECE = re.compile(
    rf"(?P<command>^[ \t]*(?:[\w., ]+=[ \t]*)?(?:!+|%(?!%|[ \t]|{_PYTHON_MAGICS})(?=\w)|{_AUTOMAGICS}|[,;/](?=\w+ ))"
    r"(?:(?<=[!%])[a-z_-]{0,20}(?!\S))?)(?P<arguments>(?:\\\r?\n|.)*)"
    r"|(?P<comment>#.*)"
    r"""|(?P<quote>\"\"\"|\'\'\')(?P<long>(?s:\\.|.)*?)(?:(?P=quote)|\Z)"""
    r"""|(?P<mark>["'])(?P<short>(?:\\\r?\n|\\.|.)*?)(?:(?P=mark)|$)"""
    r"|(?P<word>\b(?=\w{20})(?:[^\W\d]*\d){4}\w*|\b\d{9,}\b)",
    re.MULTILINE,
)
_HIDDEN = ("arguments", "comment", "long", "short", "word")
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
    text = _KEY.sub(lambda it: it[0] if (key := _key(it)) in typed_keys or key in _COMMON else f"[{MASK}]", text)
    return escaped(re.sub("`([^`]+)`", lambda it: f"`{masked_code(it[1])}`", text))


def keys_in(text: str) -> Iterator[str]:
    return map(_key, _KEY.finditer(text))


def is_plain_key(key: str) -> bool:
    return bool(_PLAIN_KEY.fullmatch(key))


def masked_message(message: str, code: str) -> str:
    """An error's text, without the pieces that are masked in `code`, and without the home folder."""
    pieces = (it[name] or "" for it in _PIECE.finditer(code) for name in _HIDDEN if _masked_piece(it) != it[0])
    words = set(pieces)
    words |= {word for piece in words for word in re.split(r"\\.|[^\w@.-]", piece) if not is_plain_key(word)}
    for word in sorted((it for it in words if len(it) > 3), key=len, reverse=True):
        message = message.replace(word, MASK)
    return escaped(message.replace(os.path.expanduser("~") + os.sep, "~" + os.sep))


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
    return escaped(str("~" / path.relative_to(home) if path.is_relative_to(home) else Path(MASK, path.name)))


def escaped(text: str) -> str:
    """With control characters spelled out, so that no terminal obeys them."""
    return _CONTROL.sub(lambda it: ascii(it[0])[1:-1], text)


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
    text = piece["short"]
    if text in _COMMON or _HARMLESS.fullmatch(text) or (_PLAIN_KEY.fullmatch(text) and _is_key(piece)):
        return piece[0]
    return piece["mark"] + _blanked(text) + piece["mark"]


def _is_key(string: re.Match[str]) -> bool:
    """In a subscript, or before a dict's colon."""
    before, after = string.string[max(0, string.start() - 80) : string.start()], string.string[string.end() :][:1]
    if after == "]":
        return bool(re.search(r"[\w\])]\[\Z", before)) and not re.search(r"\b(in|return|else|and|or|yield)\[\Z", before)
    return after == ":" and before.rstrip().endswith(("{", ","))


def _blanked(text: str, lead: str = "") -> str:
    first, *rest = (MASK if line.strip() else "" for line in text.split("\n"))
    return "\n".join([first and lead + first, *rest])
