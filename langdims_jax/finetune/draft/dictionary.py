"""Finds a dictionary's entries in a source, also where its words are inflected."""

import collections
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from langdims_jax.finetune.data.pairs import letters_of
from langdims_jax.finetune.draft.words import Word, split_words

WHOLE, INFLECTED, BY_SOUND, PART = "whole", "inflected", "by_sound", "part"
_LONGEST = 12  # words of a term
_STEM, _ENDING = 4, 3  # letters that two forms of a word must share, and may each add


class Match(NamedTuple):
    start: int
    end: int
    kind: str
    lemma: str  # of the term's last word
    words: Sequence[str]  # in the target language


class Dictionary:
    def __init__(self, entries: Mapping[str, Sequence[str]], japanese: bool) -> None:
        self._japanese = japanese
        self._terms: dict[tuple[str, str], dict[str, None]] = collections.defaultdict(dict)
        self._stems: dict[str, list[str]] = collections.defaultdict(list)
        self.sounds: list[tuple[str, str]] = []  # each term's, with each of its translations
        for entry, targets in entries.items():
            for term in filter(letters_of, re.split(r"[\[\]]", entry)):
                self._add(split_words(term, japanese), targets)

    def matches(self, words: Sequence[Word]) -> Iterator[Match]:
        for start in range(len(words)):
            for end in range(start + 1, min(start + _LONGEST, len(words)) + 1):
                run, last = words[start:end], words[end - 1]
                found = False
                for kind, key in self._keys(run):
                    if targets := self._terms.get((kind, key)):
                        found = True
                        is_changed = kind == WHOLE and last.lemma != last.text.lower()
                        yield Match(
                            start, end, INFLECTED if is_changed else kind, last.lemma, [*targets]
                        )
                if not found and len(run) == 1:
                    for lemma in self._other_forms(last.lemma):
                        yield Match(start, end, INFLECTED, lemma, [*self._terms[WHOLE, lemma]])

    def gloss(self, words: Sequence[Word]) -> list[Match]:
        """From the left, the longest term that is there whole, in any form."""
        longest = {x.start: x for x in self.matches(words) if x.kind in (WHOLE, INFLECTED)}
        chosen, start = [], 0
        while start < len(words):
            chosen += [longest[start]] if start in longest else []
            start = longest[start].end if start in longest else start + 1
        return chosen

    def _add(self, words: Sequence[Word], targets: Sequence[str]) -> None:
        keys = [x for x in self._keys(words) if x[0] != PART]
        # A definition often ends in a word or two that a sentence would not have.
        for part in (words[:-1], words[:-2]):
            if part and 2 * len(_key(part)) >= len(_key(words)):
                keys.append((PART, _key(part)))
        if len(words) == 1 and not self._japanese and keys[0] not in self._terms:
            self._stems[words[0].lemma[:_STEM]].append(words[0].lemma)
        for key in keys:
            self._terms[key] |= dict.fromkeys(targets)
        sound = "".join(word.sound for word in words)
        self.sounds += [(sound, target.lower()) for target in targets]

    def _keys(self, words: Sequence[Word]) -> list[tuple[str, str]]:
        key, sound = _key(words), "".join(word.sound for word in words)
        return [(WHOLE, key), (PART, key)] + [(BY_SOUND, sound)] * (
            self._japanese and len(sound) > 1
        )

    def _other_forms(self, word: str) -> list[str]:
        """The terms that differ least from a word, and only in their endings."""
        terms = self._stems.get(word[:_STEM], ()) if len(word) >= _STEM else ()
        changes = {term: max(map(len, endings(term, word))) for term in terms}
        return sorted((x for x in terms if changes[x] <= _ENDING), key=changes.__getitem__)[:2]


def endings(first: str, second: str) -> tuple[str, str]:
    """What is left of each after the beginning that they share."""
    shared = next(
        (n for n, (a, b) in enumerate(zip(first, second, strict=False)) if a != b),
        min(len(first), len(second)),
    )
    return first[shared:], second[shared:]


def _key(words: Sequence[Word]) -> str:
    return " ".join([*(word.text.lower() for word in words[:-1]), words[-1].lemma])
