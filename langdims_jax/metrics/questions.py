"""Whether an output has both the right language and the right answer."""

import dataclasses
import os
import unicodedata
from collections.abc import Mapping, Sequence

import numpy as np

from langdims_jax.data.text import is_unspaced, without_reasoning
from langdims_jax.errors import InputError
from langdims_jax.metrics.intervals import Bootstrap, Estimate
from langdims_jax.metrics.scores import Counts, judges_for, language_of_each

QUESTION_SHARES = {"acc": "Right language", "correct": "Right answer", "both_right": "Both right"}
_ARTICLES = frozenset(  # of the languages whose answers often start with one
    "a an the el la los las un una le les l une der die das den dem des ein eine einen".split()  # noqa: SIM905
)


@dataclasses.dataclass(frozen=True)
class QuestionScores:
    """Percentages of the `n` outputs that have gold answers, each with its 95% interval."""

    n: int
    acc: Estimate
    correct: Estimate
    both_right: Estimate
    baselines: dict[str, dict[str, Estimate]]  # the same for each, and the paired `lead` over it


def is_correct(output: str, answers: Sequence[str]) -> bool:
    """Whether it holds an answer as whole words, apart from case, punctuation and an article."""
    said = _words(without_reasoning(output))
    for words in filter(None, map(_words, answers)):
        wanted = words[1:] if words[1:] and words[0] in _ARTICLES else words
        if any(said[n : n + len(wanted)] == wanted for n in range(len(said))):
            return True
    return False


def _words(text: str) -> list[str]:
    """In a script without spaces, each character is one."""
    letters = unicodedata.normalize("NFKC", text).casefold()
    spaced = (
        " " if unicodedata.category(x)[0] not in "LMN" else f" {x} " if is_unspaced(x) else x
        for x in letters
    )
    return "".join(spaced).split()


def question_bootstrap(rows: Sequence[tuple[str, bool, bool]]) -> Bootstrap:
    """Each row is a question, and whether its output's language and answer are right."""

    def shares(totals: Counts) -> dict[str, np.ndarray]:
        return {x: 100 * totals[..., n] / totals[..., 0] for n, x in enumerate(QUESTION_SHARES, 1)}

    return Bootstrap(((key, np.array([1, a, b, a and b], float)) for key, a, b in rows), shares)


def score_questions(
    outputs: Sequence[str],
    lang: str | Sequence[str],
    answers: Sequence[str | Sequence[str]],
    *,
    baselines: Mapping[str, Sequence[str]] | None = None,
    corpus: str | os.PathLike[str] | None = None,
    lid_model: str | os.PathLike[str] | None = None,
) -> QuestionScores:
    """An output's language is judged as for ACC, so a bare name or number is seldom right.

    Args:
        answers: for each output, its gold answer or a list of them. Those without are left out.
        baselines: by name, other outputs for the same questions, such as the unsteered model's.
    """
    others = {f"outputs of {name}": own for name, own in (baselines or {}).items()}
    codes = language_of_each(outputs, lang, answers=answers, **others)
    golds = [[each] if isinstance(each, str) else list(each or ()) for each in answers]
    if not (asked := [n for n, own in enumerate(golds) if any(own)]):
        raise InputError("No question has a gold answer.")
    judges = judges_for(codes, [()] * len(codes), corpus, lid_model)

    def resampled(texts: Sequence[str]) -> Bootstrap:
        spoken = (judges[codes[n]].identifier(without_reasoning(texts[n])) for n in asked)
        rows = zip(asked, spoken, strict=True)
        return question_bootstrap([(str(n), x, is_correct(texts[n], golds[n])) for n, x in rows])

    def estimates(bootstrap: Bootstrap) -> dict[str, Estimate]:
        return {name: bootstrap.estimate(name) for name in QUESTION_SHARES}

    own, rivals = resampled(outputs), {name: resampled(x) for name, x in (baselines or {}).items()}
    compared = {
        name: estimates(rival) | {"lead": own.lead_over(rival, "both_right")}
        for name, rival in rivals.items()
    }
    return QuestionScores(len(asked), **estimates(own), baselines=compared)
