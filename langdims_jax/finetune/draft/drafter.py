"""Translates phrase by phrase, from a dictionary, aligned pairs and sound correspondences."""

import collections
import copy
import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

from rapidfuzz.distance import Levenshtein

from langdims_jax.finetune.draft.alignment import Guess, Link, Problem, phrases
from langdims_jax.finetune.draft.dictionary import Dictionary, Match, endings
from langdims_jax.finetune.draft.ngrams import CharacterModel
from langdims_jax.finetune.draft.search import Option, Path, best_paths
from langdims_jax.finetune.draft.sounds import Rules, Sounds
from langdims_jax.finetune.draft.words import Word, split_words, word_spans

type Aligned = tuple[str, str, Sequence[Link]]
_PHRASE, _FOLLOWERS, _ORDER, WIDTH = 4, 3, 5, 16
_ENDING = 3  # the most letters that a word loses when it is inflected
_NONE: collections.Counter[Any] = collections.Counter()
# Where tuning starts.
WEIGHTS = {
    "fluency": 0.5,
    "length": 1.0,
    "phrase": 0.0,
    "phrase_forward": 0.8,
    "phrase_backward": 0.3,
    "phrase_once": -0.5,
    "phrase_words": 0.5,
    "phrase_empty": -1.0,
    "phrase_alike": 0.5,
    "whole": 0.0,
    "inflected": -0.5,
    "by_sound": -2.0,
    "part": -2.0,
    "term_words": 1.0,
    "term_letters": 0.0,
    "term_share": 0.5,
    "term_alike": 2.0,
    "term_used": 0.5,
    "term_excess": -0.3,
    "ending": 0.0,
    "ending_chance": 0.5,
    "ending_words": 0.5,
    "sound": -2.0,
    "sound_score": 0.5,
    "sound_letters": 0.0,
    "copy": -3.0,
    "copy_letters": 0.0,
    "copy_name": 2.0,
}


@dataclasses.dataclass(frozen=True)
class Knowledge:
    """All that a drafter is made from, in the form that is stored."""

    entries: dict[str, list[str]]
    japanese: bool  # the source
    spaced: bool  # the target
    sounds: Rules
    pairs: Sequence[Aligned] = ()
    weights: dict[str, float] = dataclasses.field(default_factory=WEIGHTS.copy)


class Drafter:
    def __init__(self, knowledge: Knowledge, dictionary: Dictionary | None = None) -> None:
        self.knowledge = knowledge
        self.dictionary = dictionary or Dictionary(knowledge.entries, knowledge.japanese)
        self._words = sorted({word for words in knowledge.entries.values() for word in words})
        self._sounds = Sounds(knowledge.sounds, [word.lower() for word in self._words])
        self._count(knowledge.pairs)

    def knowing(self, **changes: object) -> Drafter:
        """The same drafter with other pairs or weights."""
        other = copy.copy(self)
        other.knowledge = dataclasses.replace(self.knowledge, **changes)  # type: ignore[arg-type]
        if "pairs" in changes:
            other._count(other.knowledge.pairs)
        return other

    def split(self, source: str) -> list[Word]:
        return split_words(source, self.knowledge.japanese)

    def drafts(self, source: str) -> list[Path]:
        """Different translations, the best first."""
        paths = self.search(self.options(source), self.knowledge.weights)
        return [path._replace(text=_cased_like(source, path.text)) for path in paths]

    def search(self, options: Sequence[Option], weights: dict[str, float]) -> list[Path]:
        return best_paths(options, weights, self._model, self.knowledge.spaced, WIDTH)

    def gloss(self, source: str) -> str:
        """The baseline: each term's first translation, and the other words as they sound."""
        words = self.split(source)
        parts = [word.sound if self.knowledge.japanese else word.text for word in words]
        for match in reversed(self.dictionary.gloss(words)):
            parts[match.start : match.end] = match.words[:1]
        options = [Option(n, n + 1, part, {}) for n, part in enumerate(parts)]
        return _cased_like(source, self.search(options, WEIGHTS)[0].text)

    def terms_used(self, source: str, translation: str) -> list[tuple[str, str]]:
        """The source's terms whose translation, but for its last letter, is in `translation`."""
        words, text = self.split(source), translation.lower()
        used: dict[str, str] = {}
        for match in self.dictionary.matches(words):
            term = (" " * (not self.knowledge.japanese)).join(
                x.text for x in words[slice(*match[:2])]
            )
            found = [x for x in match.words if x.lower()[: max(2, len(x) - 1)] in text]
            used |= {term: max(found, key=len)} if found and term not in used else {}
        return list(used.items())

    def problem(self, source: str, target: str) -> Problem:
        words = self.split(source)
        guesses = {
            (n, n + 1): [word.sound, self._sounds.of(word.sound)[0][0]]
            for n, word in enumerate(words)
        }
        for match in self.dictionary.matches(words):
            guesses.setdefault(match[:2], []).extend(match.words)
        units = [(n, n + 1) for n in range(len(target))]
        return Problem(
            [word.text for word in words],
            [Guess(*span, texts) for span, texts in sorted(guesses.items())],
            target,
            word_spans(target) if self.knowledge.spaced else units,
        )

    def options(self, source: str) -> list[Option]:
        words = self.split(source)
        options = [*self._from_pairs(words), *self._from_sounds(words)]
        for match in self.dictionary.matches(words):
            options += self._from_dictionary(words, match)
        for option in options:
            option.features["length"] = len(option.text)
        return options

    def _count(self, pairs: Sequence[Aligned]) -> None:
        counters = collections.defaultdict[tuple[str, ...], collections.Counter]
        self._phrases, self._endings = counters(collections.Counter), counters(collections.Counter)
        self._pieces: collections.Counter[str] = collections.Counter()
        for source, target, links in pairs:
            words = self.split(source)
            runs = {x[:2]: target[x.first : x.last] for x in phrases([*map(Link._make, links)], 8)}
            for (start, end), piece in runs.items():
                if end - start <= _PHRASE:
                    self._phrases[tuple(word.text for word in words[start:end])][piece] += 1
                    self._pieces[piece] += 1
            for match in self.dictionary.matches(words):
                for end, cause in _causes(words, match):
                    if piece := runs.get((match.start, end), ""):
                        self._count_ending(cause, match.words, piece)
        self._model = CharacterModel([*(x[1] for x in pairs), *self._words], _ORDER)

    def _count_ending(self, cause: tuple[str, ...], words: Sequence[str], piece: str) -> None:
        changes = [(endings(word, piece), word) for word in words]
        (lost, gained), word = min(changes, key=lambda x: len(x[0][0]) - len(x[1]))
        if len(lost) <= _ENDING and len(word) - len(lost) >= 2:
            kept = "" if lost else word[-1]  # an ending depends on the letter before it
            self._endings[cause][kept + lost, kept + gained] += 1

    def _likeness(self, words: Sequence[Word], text: str) -> float:
        spelt = "".join(self._sounds.of(word.sound)[0][0] for word in words)
        return Levenshtein.normalized_similarity(spelt, text.lower())

    def _from_pairs(self, words: Sequence[Word]) -> Iterator[Option]:
        for start in range(len(words)):
            for end in range(start + 1, min(start + _PHRASE, len(words)) + 1):
                counts = self._phrases.get(tuple(word.text for word in words[start:end]), _NONE)
                for text, count in counts.most_common(12):
                    features = {
                        "phrase": 1,
                        "phrase_forward": math.log(count / (counts.total() + 1)),
                        "phrase_backward": math.log(count / (self._pieces[text] + 1)),
                        "phrase_once": count == 1,
                        "phrase_words": end - start - 1,
                        "phrase_empty": not text,
                        "phrase_alike": self._likeness(words[start:end], text),
                    }
                    yield Option(start, end, text, features)

    def _from_sounds(self, words: Sequence[Word]) -> Iterator[Option]:
        for n, word in enumerate(words):
            size, is_name = len(word.sound), not word.text.islower() and n > 0
            same = word.sound if self.knowledge.japanese else word.text
            is_name &= not self.knowledge.japanese
            yield Option(n, n + 1, same, {"copy": 1, "copy_letters": size, "copy_name": is_name})
            for text, score in self._sounds.of(word.sound):
                features = {"sound": 1, "sound_score": score, "sound_letters": size}
                yield Option(n, n + 1, _cased_like(word.text, text), features)

    def _from_dictionary(self, words: Sequence[Word], match: Match) -> Iterator[Option]:
        run = words[match.start : match.end]
        letters = sum(len(word.sound) for word in run)
        used = self._phrases.get(tuple(word.text for word in run), _NONE)
        rated = [
            {
                match.kind: 1,
                "term_words": len(run) - 1,
                "term_letters": letters,
                "term_share": -math.log(len(match.words)),
                "term_alike": self._likeness(run, text),
                "term_used": math.log1p(used[text]),
                "term_excess": max(0, len(text) - letters),
            }
            for text in match.words
        ]
        ranked = sorted(zip(match.words, rated, strict=True), key=lambda x: -x[1]["term_alike"])
        for text, features in ranked[:8]:
            yield Option(match.start, match.end, text, features)
            for end, cause in _causes(words, match):
                changes = self._endings.get(cause, _NONE)
                fitting = collections.Counter(
                    {x: n for x, n in changes.items() if text[1:].endswith(x[0])}
                )
                for (lost, gained), count in fitting.most_common(3):
                    more = {
                        "ending": 1,
                        "ending_chance": math.log(count / (fitting.total() + 1)),
                        "ending_words": end - match.end,
                    }
                    changed = text.removesuffix(lost) + gained
                    yield Option(match.start, end, changed, features | more)


def _causes(words: Sequence[Word], match: Match) -> Iterator[tuple[int, tuple[str, ...]]]:
    """What may change the ending of a term's translation: its own, or the words after it."""
    own = endings(match.lemma, words[match.end - 1].text.lower())
    yield match.end, own
    for end in range(match.end + 1, min(match.end + _FOLLOWERS, len(words)) + 1):
        yield end, (str(any(own)), "", *(word.text for word in words[match.end : end]))


def _cased_like(source: str, text: str) -> str:
    return text[:1].upper() + text[1:] if source[:1].isupper() else text
