"""Outputs that a language identifier can accept, but that are no answer."""

import re
import unicodedata
from collections.abc import Callable

FAILURES = ("empty", "looping", "copied", "too_short")

# Scripts written without spaces (Thai to Myanmar, Khmer, kana, Han) count by character.
_UNSPACED = "\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
_UNITS = re.compile(f"[{_UNSPACED}]|[^\\s{_UNSPACED}]+")
# Up to 40 characters, three or more times in a row.
_REPEAT = re.compile(r"(.{1,40}?)\1{2,}")


class _Table(dict[int, str]):
    """For `str.translate`. It is filled as characters are met."""

    def __init__(self, convert: Callable[[str], str]) -> None:
        self._convert = convert

    def __missing__(self, code: int) -> str:
        return self.setdefault(code, self._convert(chr(code)))


_PLAIN = _Table(lambda c: c if unicodedata.category(c)[0] in "LMN" else " ")
_WIDENED = _Table(lambda c: c * 3 if unicodedata.east_asian_width(c) == "W" else c)


def failures(
    output: str, source: str | None, reference: str | None, prompt: str | None = None
) -> set[str]:
    """Which of FAILURES an output shows. docs/steering.md defines each."""
    text = _plain(output)
    if not text:
        return {"empty"}
    plain_source, plain_reference = _plain(source or prompt or ""), _plain(reference or "")
    yardstick = plain_reference or (plain_source if source else "")
    found = {
        "looping": _loops(text) and not _loops(plain_reference),
        "copied": _copies(text, plain_source) and not _copies(plain_reference, plain_source),
        "too_short": _size(text) < _size(yardstick) / 3,
    }
    return {name for name, shown in found.items() if shown}


def _plain(text: str) -> str:
    """Lower-case letters, marks and digits, with single spaces between words."""
    return " ".join(text.casefold().translate(_PLAIN).split())


def _size(text: str) -> int:
    # A wide (CJK) character says about as much as three letters.
    return len(text) if text.isascii() else len(text.translate(_WIDENED))


def _trigrams(text: str) -> list[tuple[str, ...]]:
    units = _UNITS.findall(text)
    return list(zip(units, units[1:], units[2:], strict=False))


def _loops(text: str) -> bool:
    trigrams = _trigrams(text)
    if len(trigrams) >= 10 and len(set(trigrams)) < 0.6 * len(trigrams):
        return True
    least, text = max(12, (size := _size(text)) / 4), text + " "
    # The pattern is slow. A run that is long enough holds one of these windows, and then again.
    window = int(least / (3 if size < len(text) else 9))
    starts = range(0, len(text), window)
    if all(text.find(text[n : n + window], n + 1, n + window + 40) < 0 for n in starts):
        return False
    return any(_size(match[0]) >= least for match in _REPEAT.finditer(text))


def _copies(text: str, source: str) -> bool:
    if not text or not source:
        return False
    trigrams, known = _trigrams(text), set(_trigrams(source))
    return text == source or sum(trigram in known for trigram in trigrams) > len(trigrams) / 2
