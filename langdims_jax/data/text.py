"""Reads text files."""

import re
from pathlib import Path

from langdims_jax.errors import InputError

LARGEST_FILE = 1 << 30  # bytes; a file is read whole, and takes several times that in memory
LONGEST_TEXT = 1 << 20  # characters of one line or cell
# Thai, Lao, Tibetan and Myanmar; Khmer; kana; Han; Yi.
_UNSPACED = re.compile("[\u0e00-\u109f\u1780-\u17ff\u3040-\u31ff\u3400-\u9fff\ua000-\ua48f]")


def read_text(path: Path) -> str:
    """UTF-8 text without its byte-order mark, with every line ending in \\n."""
    try:
        require_readable_size(path, path.stat().st_size)
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not UTF-8 text. Save it as UTF-8.") from error
    if "\0" in text:
        raise InputError(f"{path} holds NUL characters, so it is not UTF-8 text. Save it as UTF-8.")
    return text


def require_readable_size(path: Path, size: int) -> None:
    if size > LARGEST_FILE:
        raise InputError(
            f"{path} holds {size / 2**30:.1f} GiB, and at most {LARGEST_FILE / 2**30:g} GiB is "
            "read. Use a part of it."
        )


def require_readable_length(path: Path, line: int, text: str) -> str:
    if len(text) > LONGEST_TEXT:
        raise InputError(
            f"{path}, line {line}: a text of {len(text):,} characters; the limit is "
            f"{LONGEST_TEXT:,}. Put each sentence or prompt on a line of its own."
        )
    return text


def read_lines(path: Path) -> list[str]:
    """Stripped lines, blank ones included, up to the last that has text."""
    # Not splitlines, which also splits at U+2028 and would shift aligned files.
    text = read_text(path).rstrip()
    lines = enumerate(text.split("\n") if text else (), 1)
    return [require_readable_length(path, number, line.strip()) for number, line in lines]


def is_unspaced(text: str) -> bool:
    """Whether half of its letters or more are of a script that puts no spaces between words."""
    return 2 * len(_UNSPACED.findall(text)) >= max(1, sum(map(str.isalpha, text)))
