"""Reads text files."""

import re
from pathlib import Path

from langdims_jax.errors import InputError

# Thai, Lao, Tibetan and Myanmar; Khmer; kana; Han; Yi.
_UNSPACED = re.compile("[\u0e00-\u109f\u1780-\u17ff\u3040-\u31ff\u3400-\u9fff\ua000-\ua48f]")


def read_text(path: Path) -> str:
    """UTF-8 text without its byte-order mark, with every line ending in \\n."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not UTF-8 text. Save it as UTF-8.") from error
    if "\0" in text:
        raise InputError(f"{path} holds NUL characters, so it is not UTF-8 text. Save it as UTF-8.")
    return text


def read_lines(path: Path) -> list[str]:
    """Stripped lines, blank ones included, up to the last that has text."""
    # Not splitlines, which also splits at U+2028 and would shift aligned files.
    text = read_text(path).rstrip()
    return [line.strip() for line in text.split("\n")] if text else []


def is_unspaced(text: str) -> bool:
    """Whether half of its letters or more are of a script that puts no spaces between words."""
    return 2 * len(_UNSPACED.findall(text)) >= max(1, sum(map(str.isalpha, text)))
