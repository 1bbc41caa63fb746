"""Outputs that a language identifier can accept, but that are no answer."""

import re
import unicodedata

FAILURES = ("empty", "looping", "copied", "too_short")

# Scripts written without spaces (Thai to Myanmar, Khmer, kana, Han) count by character.
_UNSPACED = "\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
_UNITS = re.compile(f"[{_UNSPACED}]|[^\\s{_UNSPACED}]+")
# Up to 40 characters, three or more times in a row.
_REPEAT = re.compile(r"(.{1,40}?)\1{2,}")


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
    kept = (c if unicodedata.category(c)[0] in "LMN" else " " for c in text.casefold())
    return " ".join("".join(kept).split())


def _size(text: str) -> int:
    # A wide (CJK) character says about as much as three letters.
    return sum(3 if unicodedata.east_asian_width(c) == "W" else 1 for c in text)


def _trigrams(text: str) -> list[tuple[str, ...]]:
    units = _UNITS.findall(text)
    return list(zip(units, units[1:], units[2:], strict=False))


def _loops(text: str) -> bool:
    trigrams = _trigrams(text)
    if len(trigrams) >= 10 and len(set(trigrams)) < 0.6 * len(trigrams):
        return True
    runs = (match[0] for match in _REPEAT.finditer(text + " "))
    return any(_size(run) >= max(12, _size(text) / 4) for run in runs)


def _copies(text: str, source: str) -> bool:
    if not text or not source:
        return False
    trigrams, known = _trigrams(text), set(_trigrams(source))
    return text == source or sum(trigram in known for trigram in trigrams) > len(trigrams) / 2
