"""Reads text files, plain or gzipped, and says what kind of text a string is."""

import functools
import gzip
import itertools
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

from langdims_jax.errors import InputError

LARGEST_FILE = 1 << 30  # bytes; what is wanted of a file is held in memory
LONGEST_TEXT = 1 << 20  # characters of one line or cell
THINK, THOUGHT = "<think>", "</think>"
# Thai, Lao, Tibetan and Myanmar; Khmer; kana; Han; Yi.
_UNSPACED = re.compile("[\u0e00-\u109f\u1780-\u17ff\u3040-\u31ff\u3400-\u9fff\ua000-\ua48f]")
_FENCE = re.compile(r"^```\w*\s*$")
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")


def kind_of(path: Path) -> str:
    """The file's extension in lower case, apart from a .gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def opener(path: Path) -> functools.partial:
    return functools.partial(gzip.open if path.suffix.lower() == ".gz" else open, path)


def stream_lines(path: Path) -> Iterator[str]:
    """UTF-8 lines without a byte-order mark. Whatever ended one is now \\n, and U+2028 is text."""
    try:
        require_readable_size(path, path.stat().st_size)
        with opener(path)("rt", encoding="utf-8-sig", errors="surrogateescape") as file:
            size = 0
            for number, line in enumerate(iter(lambda: file.readline(LARGEST_FILE), ""), 1):
                if (size := size + len(line)) >= LARGEST_FILE:
                    require_readable_size(path, size + 1)
                if _NOT_TEXT.search(line):
                    raise InputError(f"{path}, line {number}: not UTF-8 text. Save it as UTF-8.")
                yield line
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(
            f"Cannot read {path}: {getattr(error, 'strerror', '') or error}."
        ) from error


def table_lines(path: Path) -> Iterator[str]:
    """As `stream_lines`, but the fences around a table that was copied from Markdown are blank."""
    lines = stream_lines(path)
    if _FENCE.fullmatch(first := next(lines, "")):
        return itertools.chain("\n", (_FENCE.sub("\n", line) for line in lines))
    return itertools.chain([first], lines)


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


def read_lines(path: Path, at_least: int = 0) -> list[str]:
    """Stripped lines, blank ones included. Those at the end count only up to `at_least` lines."""
    numbered = enumerate(stream_lines(path), 1)
    lines = [require_readable_length(path, number, line.strip()) for number, line in numbered]
    while len(lines) > at_least and not lines[-1]:
        lines.pop()
    return lines


def is_unspaced(text: str) -> bool:
    """Whether half of its letters or more are of a script that puts no spaces between words."""
    return 2 * len(_UNSPACED.findall(text)) >= max(1, sum(map(str.isalpha, text)))


def without_reasoning(output: str) -> str:
    """What a model says once it has thought; nothing if it was cut off while thinking."""
    return output.rpartition(THOUGHT)[2].partition(THINK)[0]
