"""A bilingual word list, and the dictionary terms of a sentence."""

import collections
import functools
import itertools
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from langdims_jax.data.languages import closest_names
from langdims_jax.data.rows import Row
from langdims_jax.data.tables import read_table
from langdims_jax.data.text import is_unspaced
from langdims_jax.errors import InputError
from langdims_jax.finetune.data.pairs import Pair, letters_of, tidy

_SEPARATORS = re.compile(r"[,;/、，；／。]")
_REMARKS = re.compile(r"\(.*?\)|（.*?）")
# One kana or one letter is found in almost any sentence; one Han character is a word.
_TOO_SHORT = re.compile(r"[^\u3400-\u9fff]?")
_SENTENCE = 6  # letters


class Lexicon:
    def __init__(self, words: Mapping[str, Sequence[str]]) -> None:
        """`words` lists the right target words of each source term, the preferred one first."""
        self.words = words

    @functools.cached_property
    def _lengths(self) -> list[int]:
        return sorted(set(map(len, self.words)), reverse=True)

    def terms(self, text: str) -> Iterator[tuple[int, str]]:
        """Each term and where it starts: from the left, the longest first, in any letter case."""
        start = 0
        while start < len(text):
            spans = ((start, start + n) for n in self._lengths if start + n <= len(text))
            found = (
                x for x in spans if text[slice(*x)].lower() in self.words and _is_word(text, *x)
            )
            if span := next(found, None):
                yield start, text[slice(*span)].lower()
            start = span[1] if span else start + 1

    def count_hits(self, source: str, output: str) -> tuple[int, int]:
        """How many of the source's terms have any of their words in the output, and of how many."""
        terms = {term for _, term in self.terms(source)}
        return sum(any(_holds(output, word) for word in self.words[x]) for x in terms), len(terms)

    def substitute(self, text: str) -> str:
        parts: list[str] = []
        end = 0
        for start, term in self.terms(text):
            parts += text[end:start], self.words[term][0]
            end = start + len(term)
        return "".join([*parts, text[end:]])

    def attested(self, pairs: Sequence[Pair]) -> collections.Counter[tuple[str, str]]:
        """How often each (word, term) has the term in a source and the word in its target."""
        return collections.Counter(
            (word, term)
            for source, target in pairs
            for _, term in self.terms(source)
            for word in self.words[term]
            if _holds(target, word)
        )

    def without(self, held_out: Sequence[Pair]) -> Lexicon:
        """Leaves out the entries that carry a side of one of these pairs."""
        in_term, in_word = (_carrier([pair[side] for pair in held_out]) for side in (0, 1))
        kept = {x: [*itertools.filterfalse(in_word, y)] for x, y in self.words.items()}
        return Lexicon({term: words for term, words in kept.items() if words and not in_term(term)})

    def preferring(self, counts: Mapping[tuple[str, str], int]) -> Lexicon:
        return Lexicon(
            {
                term: sorted(words, key=lambda word: -counts.get((word, term), 0))
                for term, words in self.words.items()
            }
        )


def commonest_words(
    counts: collections.Counter[tuple[str, str]], number: int, is_wanted: Callable[[str], bool]
) -> dict[str, str]:
    """Target words with their commonest gloss."""
    totals: collections.Counter[str] = collections.Counter()
    glosses: dict[str, str] = {}
    for (word, term), count in counts.most_common():
        totals[word] += count
        glosses.setdefault(word, term)
    words = [word for word, _ in totals.most_common() if is_wanted(word)]
    return {word: glosses[word] for word in words[:number]}


def read_lexicon(path: Path, source: str, target: str, only: str | None = None) -> Lexicon:
    """A cell may list several words, and remarks in brackets are ignored.

    Args:
        source, target: the two columns, by name or by language.
        only: COLUMN=VALUE, to use only such rows.
    """
    keys = source, target
    rows: Iterable[Row] = read_table(
        path, lambda cells: all(closest_names(x, cells) for x in keys), f"{source} and {target}"
    )
    columns = functools.cache(lambda *names: [[*closest_names(x, names), x][0] for x in keys])
    if only:
        column, _, value = (part.strip() for part in only.partition("="))
        rows = [x for x in rows if x.required_text(column).strip().casefold() == value.casefold()]
    words: dict[str, dict[str, None]] = collections.defaultdict(dict)
    for row in rows:
        terms, targets = (_listed(row.text(name) or "") for name in columns(*row.columns))
        for term in terms if targets else ():
            if not _TOO_SHORT.fullmatch(term):
                words[term.lower()] |= dict.fromkeys(targets)
    if not words:
        raise InputError(f"{path} has no row with both words{f' and {only}' if only else ''}.")
    return Lexicon({term: list(targets) for term, targets in words.items()})


def _carrier(sentences: Sequence[str]) -> Callable[[str], bool]:
    """Whether a cell is one of the sentences, or holds one that is longer than a word may be.
    Cells are cut at commas, so each such clause of a sentence counts as one too."""
    whole = {letters_of(text) for text in sentences}
    clauses = {
        letters_of(x) for text in sentences if len(parts := _listed(text)) > 1 for x in parts
    }
    long = {text for text in whole if len(text) >= _SENTENCE}
    same = whole | {text for text in clauses if len(text) >= 2 * _SENTENCE}

    def carries(cell: str) -> bool:
        text = letters_of(cell)
        spans = itertools.combinations(range(len(text) + 1), 2) if len(text) > _SENTENCE else ()
        return text in same or any(text[start:end] in long for start, end in spans)

    return carries


def _listed(cell: str) -> list[str]:
    return list(filter(None, map(tidy, _SEPARATORS.split(_REMARKS.sub("", cell)))))


def _is_word(text: str, start: int, end: int) -> bool:
    """In a script that has spaces, a word may not be part of a longer one. In any, it keeps the
    marks of its letters."""
    edges = (text[n - 1 : n + 1] for n in (start, end) if 0 < n < len(text))
    return not any(
        unicodedata.category(edge[1])[0] == "M"
        or all(map(_is_in_word, edge))
        and not is_unspaced(edge)
        for edge in edges
    )


def _is_in_word(letter: str) -> bool:
    return unicodedata.category(letter)[0] in "LMN" or letter in "\u200c\u200d"  # the joiners


def _holds(text: str, word: str) -> bool:
    text, word = text.lower(), word.lower()
    return word in text and any(
        _is_word(text, *x.span()) for x in re.finditer(re.escape(word), text)
    )
