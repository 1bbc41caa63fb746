"""Sound correspondences between related languages, learnt from words that look alike."""

import collections
import functools
import math
from collections.abc import Iterable, Sequence

from rapidfuzz.distance import Levenshtein

from langdims_jax.finetune.draft.alignment import Guess, Problem, align, phrases
from langdims_jax.finetune.draft.ngrams import CharacterModel
from langdims_jax.finetune.draft.search import Option, best_paths

type Rules = dict[str, dict[str, int]]
"""How often each run of a source's letters became each run of the target's."""

_START, _END = "^", "$"
_CONTEXT, _MOST_COGNATES, _LONGEST = 3, 5000, 40
_ALIKE = 0.33  # the least share of letters that a cognate keeps
_WEIGHTS = {"chance": 1.0, "rule": -0.3, "fluency": 0.3, "length": 0.6}


def learn_sounds(pairs: Iterable[tuple[str, str]]) -> Rules:
    alike = sorted({x for x in pairs if Levenshtein.normalized_similarity(*x) >= _ALIKE})
    alike = [x for x in alike if max(map(len, x)) <= _LONGEST]
    problems = [
        Problem(
            source,
            [Guess(n, n + 1, [letter]) for n, letter in enumerate(source)],
            target,
            [(n, n + 1) for n in range(len(target))],
        )
        for source, target in alike[:: len(alike) // _MOST_COGNATES + 1]
    ]
    rules: Rules = collections.defaultdict(collections.Counter)
    for (source, _, target, _), links in zip(problems, align(problems, 3), strict=True):
        for start, end, first, last in phrases(links, _CONTEXT):
            for run in _runs("".join(source), start, end):
                rules[run][target[first:last]] += 1
    return {run: dict(counts) for run, counts in rules.items()}


class Sounds:
    def __init__(self, rules: Rules, words: Sequence[str]) -> None:
        """`words` show how the target language spells."""
        self._model = CharacterModel(words, 3)
        self._choices = {
            run: [
                (text, {"chance": math.log(count / total), "rule": 1, "length": len(text)})
                for text, count in collections.Counter(counts).most_common(4)
            ]
            for run, counts in rules.items()
            if (total := sum(counts.values()) + 1) > 2
        }
        self.of = functools.cache(self._of)

    def _of(self, word: str) -> list[tuple[str, float]]:
        """What a word would be in the target language: some spellings, and their scores."""
        options = [
            Option(n, n + 1, letter, {"chance": -4, "rule": 1, "length": 1})
            for n, letter in enumerate(word)
        ]
        for start in range(len(word)):
            for end in range(start + 1, min(start + _CONTEXT, len(word)) + 1):
                known = next(filter(self._choices.__contains__, _runs(word, start, end)), None)
                options += [Option(start, end, *x) for x in self._choices.get(known or "", ())]
        paths = best_paths(options, _WEIGHTS, self._model, spaced=False, width=4)
        return [(path.text, path.score - paths[0].score) for path in paths]


def _runs(word: str, start: int, end: int) -> list[str]:
    """A run of letters with marks for the word's edges that it touches, and then without."""
    marked = _START * (start == 0) + word[start:end] + _END * (end == len(word))
    return list(dict.fromkeys((marked, word[start:end])))
