"""BLEU, chrF, TER, token ROUGE and dictionary terms, all from rows of counts that can be summed."""

import collections
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float
from sacrebleu.metrics import BLEU, TER

from langdims_jax.metrics.identification import normalised
from langdims_jax.metrics.scores import Counts, bleu_tokenizer, character_counts, chrf_of, signature

LABELS = {
    "chrf": "chrF",
    "bleu": "BLEU",
    "ter": "TER",
    "rouge1": "ROUGE-1",
    "rouge2": "ROUGE-2",
    "rougeL": "ROUGE-L",
    "terms": "Terms",
}
# A row: 1; ROUGE-1, -2 and -L; edits and reference length; terms found and wanted; BLEU's
# statistics; chrF's.
_ROUGES, _EDITS, _TERMS, _WORDS, _CHARACTERS = 1, 4, 6, slice(8, 18), slice(18, 36)


class Scorer:
    def __init__(self, lang: str, references: Sequence[str]) -> None:
        self._tokenizer = bleu_tokenizer(lang, references)
        self._bleu, self._ter = BLEU(tokenize=self._tokenizer, force=True), TER()

    @property
    def signatures(self) -> list[str]:
        tokens = f"on the tokens of {self._tokenizer}"
        ter = signature(self._ter) + ("" if self._tokenizer == "13a" else f", {tokens}")
        return [signature(self._bleu), signature(), ter, f"ROUGE|mean F1 {tokens}"]

    def counts(self, output: str, reference: str, terms: tuple[int, int] = (0, 0)) -> Counts:
        output, reference = normalised(output), normalised(reference)
        made, wanted = (self._bleu.tokenizer(text) for text in (output, reference))
        edited = (output, reference) if self._tokenizer == "13a" else (made, wanted)
        [edits] = self._ter._extract_corpus_statistics([edited[0]], [[edited[1]]])
        [words] = self._bleu._extract_corpus_statistics([output], [[reference]])
        rouges = rouge(made.split(), wanted.split())
        return np.array([1, *rouges, *edits, *terms, *words, *character_counts(output, reference)])


def translation_scores(totals: Counts) -> dict[str, Float[np.ndarray, " sets"]]:
    """The scores of each row of summed counts, from 0 to 100. TER can pass 100."""

    def percent(column: int, of: int) -> np.ndarray:
        return 100 * totals[:, column] / np.maximum(totals[:, of], 1)

    statistics = totals[:, _WORDS].astype(int).tolist()
    return {
        "chrf": chrf_of(totals[:, _CHARACTERS]),
        "bleu": np.array(
            [BLEU.compute_bleu(x[2:6], x[6:], x[0], x[1], "exp").score for x in statistics]
        ),
        "ter": percent(_EDITS, _EDITS + 1),
        **{f"rouge{kind}": percent(_ROUGES + n, 0) for n, kind in enumerate("12L")},
        "terms": percent(_TERMS, _TERMS + 1),
    }


def rouge(made: Sequence[str], wanted: Sequence[str]) -> list[float]:
    """F1 of ROUGE-1, -2 and -L on plain tokens. The libraries stem, or drop non-Latin text."""
    scores = []
    for n in (1, 2):
        first, second = (
            collections.Counter(tuple(x[i : i + n]) for i in range(len(x) - n + 1))
            for x in (made, wanted)
        )
        scores.append(2 * (first & second).total() / max(1, first.total() + second.total()))
    common = [0] * (len(wanted) + 1)  # the longest common subsequence with each prefix
    for token in made:
        before = common.copy()
        for n, other in enumerate(wanted):
            common[n + 1] = before[n] + 1 if token == other else max(before[n + 1], common[n])
    return [*scores, 2 * common[-1] / max(1, len(made) + len(wanted))]
