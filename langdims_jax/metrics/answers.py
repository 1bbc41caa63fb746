"""Scores of chat answers: the Language Confusion Benchmark's line-level pass rate (Marchisio et
al. 2024), and the measures that keep it honest."""

import dataclasses
import os
import string
from collections.abc import Sequence

import numpy as np

from langdims_jax.data.text import is_unspaced, without_reasoning
from langdims_jax.metrics.failures import failures
from langdims_jax.metrics.identification import Identifier
from langdims_jax.metrics.scores import identifier_names, judges_for, language_of_each

_THRESHOLD, _FEWEST_WORDS = 0.3, 5
_PUNCTUATION = str.maketrans({"—": " ", "،": None} | dict.fromkeys(string.punctuation))
_RIVALS, _CLOSEST_SHARE = 200, 0.1


@dataclasses.dataclass(frozen=True)
class AnswerScores:
    """All but `n` run from 0 to 100."""

    n: int
    pass_rate: float  # of the answers that are not skipped, as the benchmark counts
    passed: float  # of all answers
    skipped: float  # with no line of five words
    looping: float
    on_topic: float | None  # None without ten different prompts; chance is 10
    identifier: str  # what decided the language


def score_answers(
    outputs: Sequence[str],
    lang: str | Sequence[str],
    prompts: Sequence[str] | None = None,
    *,
    corpus: str | os.PathLike[str] | None = None,
    lid_model: str | os.PathLike[str] | None = None,
) -> AnswerScores:
    """An answer passes if every line of five or more words is in its language."""
    codes, n = language_of_each(outputs, lang, prompts=prompts), len(outputs)
    outputs, judges = (
        list(map(without_reasoning, outputs)),
        judges_for(codes, [()] * n, corpus, lid_model),
    )
    verdicts = [_passes(x, judges[code].identifier) for x, code in zip(outputs, codes, strict=True)]
    passed, skipped = verdicts.count(True), verdicts.count(None)
    looping = sum("looping" in failures(output, None, None) for output in outputs)
    return AnswerScores(
        n,
        100 * passed / max(n - skipped, 1),
        100 * passed / n,
        100 * skipped / n,
        100 * looping / n,
        _on_topic(outputs, prompts) if prompts and len(set(prompts)) >= 10 else None,
        identifier_names(judges),
    )


def _passes(answer: str, identifier: Identifier) -> bool | None:
    lines = answer.partition("\nQ:")[0].translate(_PUNCTUATION).split("\n")
    judged = [line for line in lines if _words(line) >= _FEWEST_WORDS]
    return all(identifier(line, _THRESHOLD) for line in judged) if judged else None


def _words(line: str) -> float:
    """In a script without spaces, two characters stand for a word."""
    return sum(max(1, sum(map(is_unspaced, run)) / 2) for run in line.split())


def _on_topic(outputs: Sequence[str], prompts: Sequence[str]) -> float:
    """The share of answers that have their own prompt among the closest tenth of the prompts.

    Closeness is in character n-grams, since names and cognates carry over between languages.
    """
    from sklearn.feature_extraction.text import TfidfVectorizer  # a second to import

    unique = {prompt: number for number, prompt in enumerate(dict.fromkeys(prompts))}
    vectorizer = TfidfVectorizer(
        analyzer="char_wb", ngram_range=(3, 5), strip_accents="unicode", sublinear_tf=True
    )
    asked, answered = vectorizer.fit_transform(unique), vectorizer.transform(outputs)
    own = np.asarray(answered.multiply(asked[[unique[x] for x in prompts]]).sum(1))
    rivals = (answered @ asked[:: -(-len(unique) // _RIVALS)].T).toarray()
    return 100 * float(np.mean((rivals >= own - 1e-9).mean(1) <= _CLOSEST_SHARE))
