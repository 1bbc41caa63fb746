"""The dimensions paper's ACC, BLEU and A×B, and the measures that keep them honest."""

import dataclasses
import functools
import os
import statistics
from collections.abc import Sequence

from sacrebleu.metrics import BLEU, CHRF

from langdims_jax.data.languages import language_code
from langdims_jax.errors import InputError
from langdims_jax.metrics.failures import FAILURES, failures
from langdims_jax.metrics.identification import load_identifier

_TOKENIZERS = {"zh": "zh", "yue": "zh", "ja": "ja-mecab"} | dict.fromkeys(
    ("th", "lo", "km", "my", "bo"), "char"
)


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
    n = len(outputs)
    codes = [language_code(name) for name in ([lang] * n if isinstance(lang, str) else lang)]
    if not n:
        raise InputError("There are no outputs to score.")
    columns = {"languages": codes, "references": references, "sources": sources, "prompts": prompts}
    for name, column in columns.items():
        if column is not None and len(column) != n:
            raise InputError(f"There are {n} outputs but {len(column)} {name}.")

    outputs, identifier = (
        [output.strip() for output in outputs],
        load_identifier(os.fspath(lid_model) if lid_model else None),
    )
    successes = [row for row in range(n) if identifier.is_in(outputs[row], codes[row])]
    absent = [None] * n
    faults = list(
        map(failures, outputs, sources or absent, references or absent, prompts or absent)
    )
    empty, looping, copied, too_short = (
        100 * sum(name in found for found in faults) / n for name in FAILURES
    )
    scores = Scores(n, 100 * len(successes) / n, empty, looping, copied, too_short)
    if references is None:
        return scores

    metrics = [_bleu(codes[row]) for row in successes]
    sentences = [
        metric.sentence_score(outputs[row], [references[row]])
        for metric, row in zip(metrics, successes, strict=True)
    ]
    bleu = statistics.fmean(sentence.score for sentence in sentences) if sentences else 0.0
    # Corpus BLEU from the sentences' counts, since languages may differ in their tokenizer.
    corpus = BLEU.compute_bleu(
        correct=[sum(sentence.counts[order] for sentence in sentences) for order in range(4)],
        total=[sum(sentence.totals[order] for sentence in sentences) for order in range(4)],
        sys_len=sum(sentence.sys_len for sentence in sentences),
        ref_len=sum(sentence.ref_len for sentence in sentences),
        smooth_method="exp",
    )
    chrf = CHRF()
    return dataclasses.replace(
        scores,
        bleu=bleu,
        acc_x_bleu=scores.acc * bleu / 100,
        corpus_bleu=corpus.score,
        chrf=chrf.corpus_score(outputs, [list(references)]).score,
        signatures=(
            *sorted({f"BLEU|{metric.get_signature()}" for metric in set(metrics)}),
            f"chrF|{chrf.get_signature()}",
        ),
    )


def is_usable(output: str, code: str, source: str, reference: str | None = None) -> bool:
    """In the wanted language, and neither empty, looping, copied nor far too short."""
    return load_identifier(None).is_in(output, code) and not failures(output, source, reference)


def sentence_chrf(output: str, reference: str) -> float:
    return CHRF().sentence_score(output, [reference]).score


@functools.cache
def _bleu(code: str) -> BLEU:
    return BLEU(tokenize=_TOKENIZERS.get(code.partition("-")[0], "13a"), effective_order=True)
