"""The dimensions paper's ACC, BLEU and A×B, and the measures that keep them honest.

Each output is judged once, into a row of counts. The scores of any set of outputs follow from the
sum of its rows, which is what makes pooling and resampling cheap.
"""

import dataclasses
import functools
import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from sacrebleu.metrics import BLEU, CHRF, TER

from langdims_jax.data.languages import language_code
from langdims_jax.errors import InputError
from langdims_jax.metrics.failures import FAILURES, failures
from langdims_jax.metrics.identification import load_identifier

Counts = Float[np.ndarray, "*sets counts"]
HEADLINE = {"acc": "ACC", "bleu": "BLEU", "acc_x_bleu": "A×B", "chrf": "chrF"}  # and their labels
_TOKENIZERS = {"zh": "zh", "yue": "zh", "ja": "ja-mecab"} | dict.fromkeys(
    ("th", "lo", "km", "my", "bo"), "char"
)
# A row of counts: 1, success, each failure; of a success, sentence BLEU and its 10 statistics; and
# the character n-grams of the output, of the reference and of both, for each n up to 6.
_FAILED, _SENTENCE_BLEU, _WORDS, _CHARACTERS = slice(2, 6), 6, slice(7, 17), slice(17, 35)
_CHRF = CHRF()


@dataclasses.dataclass(frozen=True)
class Scores:
    """All but `n` run from 0 to 100. Those that need references are None without them."""

    n: int
    acc: float  # outputs in the wanted language: the successes
    empty: float
    looping: float
    copied: float
    too_short: float
    bleu: float | None = None  # mean sentence BLEU of the successes
    acc_x_bleu: float | None = None
    corpus_bleu: float | None = None  # of the successes
    chrf: float | None = None  # corpus chrF of all outputs
    signatures: tuple[str, ...] = ()


class Judgement(NamedTuple):
    success: bool
    failures: list[str]
    counts: list[float]

    @property
    def usable(self) -> bool:
        return self.success and not self.failures

    @property
    def chrf(self) -> float:
        return float(chrf_of(np.array(self.counts[_CHARACTERS])))


def judge(
    output: str,
    code: str,
    reference: str | None,
    source: str | None,
    prompt: str | None = None,
    lid_model: str | os.PathLike[str] | None = None,
) -> Judgement:
    output = output.strip()
    success = load_identifier(os.fspath(lid_model) if lid_model else None).is_in(output, code)
    shown = failures(output, source, reference, prompt)
    counts: list[float] = [1, int(success), *(int(name in shown) for name in FAILURES)]
    counts += [0] * (_CHARACTERS.stop - len(counts))
    if reference is not None:
        counts[_CHARACTERS] = character_counts(output, reference)
        if success:
            bleu = _bleu(code).sentence_score(output, [reference])
            counts[_SENTENCE_BLEU] = bleu.score
            counts[_WORDS] = [*bleu.counts, *bleu.totals, bleu.sys_len, bleu.ref_len]
    return Judgement(success, [name for name in FAILURES if name in shown], counts)


def headline(totals: Counts) -> dict[str, Float[np.ndarray, "*sets"]]:
    """The HEADLINE scores of any number of sets of outputs, from their summed counts."""
    outputs, successes, bleu = totals[..., 0], totals[..., 1], totals[..., _SENTENCE_BLEU]
    return {
        "acc": 100 * successes / np.maximum(outputs, 1),
        "bleu": bleu / np.maximum(successes, 1),
        "acc_x_bleu": bleu / np.maximum(outputs, 1),
        "chrf": chrf_of(totals[..., _CHARACTERS]),
    }


def pool(totals: Counts) -> Scores:
    """All scores of one set of outputs with references, from its summed counts."""
    *ngrams, length, reference_length = totals[_WORDS].astype(int).tolist()
    # From the counts, since languages may differ in their tokenizer.
    corpus = BLEU.compute_bleu(ngrams[:4], ngrams[4:], length, reference_length, "exp")
    values = headline(totals) | dict(zip(FAILURES, 100 * totals[_FAILED] / totals[0], strict=True))
    scores = {name: float(value) for name, value in values.items()}
    return Scores(int(totals[0]), **scores, corpus_bleu=corpus.score, signatures=())


def score(
    outputs: Sequence[str],
    lang: str | Sequence[str],
    references: Sequence[str] | None = None,
    sources: Sequence[str] | None = None,
    *,
    prompts: Sequence[str | None] | None = None,
    lid_model: str | os.PathLike[str] | None = None,
) -> Scores:
    """Scores outputs in one language, or with a `lang` for each, pooled over sentences.

    Args:
        sources: what each output translates, to detect copies.
        prompts: without sources, copies of these are detected.
        lid_model: a fastText model such as lid.176.bin, in place of the bundled lid.176.ftz.
    """
    codes = language_of_each(outputs, lang, references=references, sources=sources, prompts=prompts)
    n = len(outputs)
    absent = [None] * n
    rest = references or absent, sources or absent, prompts or absent, [lid_model] * n
    judgements = list(map(judge, outputs, codes, *rest, strict=True))
    scores = pool(np.sum([each.counts for each in judgements], axis=0))
    if references is None:
        return dataclasses.replace(scores, bleu=None, acc_x_bleu=None, corpus_bleu=None, chrf=None)
    scored = [code for code, each in zip(codes, judgements, strict=True) if each.success]
    return dataclasses.replace(scores, signatures=signatures(scored))


def language_of_each(
    outputs: Sequence[str], lang: str | Sequence[str], **columns: Sequence[str | None] | None
) -> list[str]:
    """Also checks that each of `columns` has an entry for every output."""
    n = len(outputs)
    codes = [language_code(name) for name in ([lang] * n if isinstance(lang, str) else lang)]
    if not n:
        raise InputError("There are no outputs to score.")
    for name, column in {"languages": codes, **columns}.items():
        if column is not None and len(column) != n:
            raise InputError(f"There are {n} outputs but {len(column)} {name}.")
    return codes


def signatures(codes: Sequence[str]) -> tuple[str, ...]:
    """sacrebleu's record of how these languages are scored."""
    return tuple(sorted({signature(), *(signature(_bleu(code)) for code in set(codes))}))


def signature(metric: BLEU | CHRF | TER = _CHRF) -> str:
    metric.corpus_score([""], [[""]])  # it learns the number of references from a use
    return f"{'chrF' if metric is _CHRF else type(metric).__name__}|{metric.get_signature()}"


def bleu_tokenizer(code: str) -> str:
    return _TOKENIZERS.get(code.partition("-")[0], "13a")


def sentence_chrf(output: str, reference: str) -> float:
    return float(chrf_of(np.array(character_counts(output, reference))))


def character_counts(output: str, reference: str) -> list[float]:
    return _CHRF._extract_corpus_statistics([output], [[reference]])[0]


def chrf_of(counts: Float[np.ndarray, "*sets 18"]) -> Float[np.ndarray, "*sets"]:
    """sacrebleu's chrF for many sets at once: F2 of the mean n-gram precision and recall."""
    made, wanted, matched = (counts[..., part::3] for part in range(3))
    orders = np.maximum(((made > 0) & (wanted > 0)).sum(-1), 1)
    precision, recall = ((matched / np.maximum(n, 1)).sum(-1) / orders for n in (made, wanted))
    return 500 * precision * recall / np.maximum(4 * precision + recall, np.finfo(float).tiny)


@functools.cache
def _bleu(code: str) -> BLEU:
    return BLEU(tokenize=bleu_tokenizer(code), effective_order=True)
