"""The dimensions paper's ACC, BLEU and A×B, and the measures that keep them honest.

Each output is judged once, into a row of counts. The scores of any set of outputs follow from the
sum of its rows, which is what makes pooling and resampling cheap.
"""

import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
from sacrebleu.metrics import BLEU, CHRF, TER

from langdims_jax.data.corpus import read_corpus
from langdims_jax.data.languages import language_code
from langdims_jax.data.text import is_unspaced, without_reasoning
from langdims_jax.errors import InputError
from langdims_jax.metrics.failures import FAILURES, failures
from langdims_jax.metrics.identification import Identifier, normalised
from langdims_jax.store.generations import LENGTH

Counts = Float[np.ndarray, "*sets counts"]
HEADLINE = {"acc": "ACC", "bleu": "BLEU", "acc_x_bleu": "A×B", "chrf": "chrF"}  # and their labels
_TOKENIZERS = {"zh": "zh", "yue": "zh", "ja": "ja-mecab"} | dict.fromkeys(
    ("ko", "th", "lo", "km", "my", "bo"), "char"
)
type Reference = str | Sequence[str | None] | None  # one, several, or none
# A row of counts: 1, success, each failure; of a success, sentence BLEU and its 10 statistics; and
# the character n-grams of the output, of the reference and of both, for each n up to 6.
_FAILED, _SENTENCE_BLEU, _WORDS, _CHARACTERS = slice(2, 6), 6, slice(7, 17), slice(17, 35)
_CHRF = CHRF()


@dataclasses.dataclass(frozen=True)
class Scores:
    """All but the counts run from 0 to 100. Those that need references are None without them."""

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
    reference_acc: float | None = None  # the ACC of the references themselves
    identifier: str | None = None  # what decided the language
    unreferenced: int = 0  # outputs without a reference, which BLEU and chrF leave out
    cut: float | None = None  # outputs that a length limit ended, where that is known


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


class Judge:
    """Scores outputs in one language. `sentences` are human text in it, to identify it by."""

    def __init__(
        self,
        code: str,
        sentences: Sequence[str] = (),
        lid_model: str | os.PathLike[str] | None = None,
    ) -> None:
        self.identifier = Identifier(code, sentences, lid_model)
        self.bleu = BLEU(tokenize=bleu_tokenizer(code, sentences), effective_order=True)

    def __call__(
        self, output: str, reference: Reference, source: str | None, prompt: str | None = None
    ) -> Judgement:
        output, references = normalised(without_reasoning(output)), _listed(reference)
        success = self.identifier(output)
        shown = failures(output, source and normalised(source), [*references, None][0], prompt)
        counts: list[float] = [1, int(success), *(int(name in shown) for name in FAILURES)]
        counts += [0] * (_CHARACTERS.stop - len(counts))
        if references:
            counts[_CHARACTERS] = character_counts(output, *references)
            if success:
                bleu = self.bleu.sentence_score(output, references)
                counts[_SENTENCE_BLEU] = bleu.score
                counts[_WORDS] = [*bleu.counts, *bleu.totals, bleu.sys_len, bleu.ref_len]
        return Judgement(success, [name for name in FAILURES if name in shown], counts)


def _listed(reference: Reference) -> list[str]:
    given = [reference] if isinstance(reference, str | None) else reference
    if not isinstance(given, Sequence) or not all(isinstance(x, str | None) for x in given):
        raise InputError(f"A reference must be a text or a list of texts, but is {reference!r}.")
    return [text for each in given if (text := normalised(each or ""))]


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
    scores: dict[str, Any] = {name: float(value) for name, value in values.items()}
    return Scores(int(totals[0]), **scores, corpus_bleu=corpus.score, signatures=())


def score(
    outputs: Sequence[str],
    lang: str | Sequence[str],
    references: Sequence[Reference] | None = None,
    sources: Sequence[str] | None = None,
    *,
    prompts: Sequence[str | None] | None = None,
    corpus: str | os.PathLike[str] | None = None,
    lid_model: str | os.PathLike[str] | None = None,
) -> Scores:
    """Scores outputs in one language, or with a `lang` for each, pooled over sentences.

    Args:
        references: for each output a text, a list of texts, or nothing.
        sources: what each output translates, to detect copies.
        prompts: without sources, copies of these are detected.
        corpus: text to identify a language by, if fastText does not know it. By default that is
            the references.
        lid_model: a fastText model such as lid.176.bin, in place of the bundled lid.176.ftz.
    """
    codes = language_of_each(outputs, lang, references=references, sources=sources, prompts=prompts)
    n = len(outputs)
    given, *asked = ([None] * n if x is None else x for x in (references, sources, prompts))
    listed = list(map(_listed, given))
    judges = judges_for(codes, listed, corpus, lid_model)
    rows = zip(codes, outputs, listed, *asked, strict=True)
    counts = np.array([judges[code](*row).counts for code, *row in rows])
    scores, has_reference = pool(counts.sum(0)), np.array(list(map(bool, listed)))
    reasons = [getattr(output, "finish_reason", None) for output in outputs]
    scores = dataclasses.replace(
        scores,
        identifier=identifier_names(judges),
        cut=100 * reasons.count(LENGTH) / n if any(reasons) else None,
        unreferenced=0 if references is None else n - int(has_reference.sum()),
    )
    if not has_reference.any():
        return dataclasses.replace(scores, bleu=None, acc_x_bleu=None, corpus_bleu=None, chrf=None)
    compared = pool(counts[has_reference].sum(0))
    known = [
        judges[code].identifier(x) for code, own in zip(codes, listed, strict=True) for x in own
    ]
    return dataclasses.replace(
        scores,
        bleu=compared.bleu,
        acc_x_bleu=scores.acc * (compared.bleu or 0) / 100,
        corpus_bleu=compared.corpus_bleu,
        chrf=compared.chrf,
        signatures=signatures(judges.values(), _listed_count(listed)),
        reference_acc=100 * sum(known) / len(known),
    )


def judges_for(
    codes: Sequence[str],
    references: Sequence[Sequence[str]],
    corpus: str | os.PathLike[str] | None,
    lid_model: str | os.PathLike[str] | None,
) -> dict[str, Judge]:
    """A judge for each language, from the corpus's text in it, or else from its references."""
    texts: dict[str, list[str]] = {code: [] for code in codes}
    for code, own in zip(codes, references, strict=True):
        texts[code] += own
    if corpus:
        found = read_corpus(corpus, [], optional=texts)
        texts |= {code: found[code] for code in texts if found.has(code)}
    return {code: Judge(code, own, lid_model) for code, own in texts.items()}


def identifier_names(judges: Mapping[str, Judge]) -> str:
    names = {code: judge.identifier.name for code, judge in judges.items()}
    if len(set(names.values())) == 1:
        return names.popitem()[1]
    return "; ".join(f"{code}: {name}" for code, name in names.items())


def language_of_each(
    outputs: Sequence[str], lang: str | Sequence[str], **columns: Sequence[Reference] | None
) -> list[str]:
    """Also checks that each of `columns` has an entry for every output."""
    n = len(outputs)
    codes = [language_code(name) for name in ([lang] * n if isinstance(lang, str) else lang)]
    for name, column in {"outputs": outputs, "languages": codes, **columns}.items():
        if isinstance(column, str):
            raise InputError(f"Give the {name} as a list, not as one string.")
        if column is not None and len(column) != n:
            raise InputError(f"There are {n} outputs but {len(column)} {name}.")
    if not n:
        raise InputError("There are no outputs to score.")
    return codes


def _listed_count(references: Sequence[Sequence[str]]) -> str:
    counts = set(map(len, references)) - {0}
    return str(*counts) if len(counts) == 1 else "var"


def signatures(judges: Iterable[Judge], references: str = "1") -> tuple[str, ...]:
    """sacrebleu's record of how these languages are scored, with so many references an output."""
    found = {signature(), *(signature(judge.bleu) for judge in judges)}
    return tuple(sorted(each.replace("nrefs:1", f"nrefs:{references}") for each in found))


def signature(metric: BLEU | CHRF | TER = _CHRF) -> str:
    metric.corpus_score([""], [[""]])  # it learns the number of references from a use
    return f"{'chrF' if metric is _CHRF else type(metric).__name__}|{metric.get_signature()}"


def bleu_tokenizer(code: str, sentences: Sequence[str] = ()) -> str:
    """A language without a tokenizer of its own is scored by character if its script has no
    spaces, since word BLEU is near zero there whatever the quality."""
    usual = "char" if is_unspaced("".join(sentences[:1000])) else "13a"
    return _TOKENIZERS.get(code.partition("-")[0], usual)


def sentence_chrf(output: str, reference: str) -> float:
    return float(chrf_of(np.array(character_counts(normalised(output), normalised(reference)))))


def character_counts(output: str, *references: str) -> list[float]:
    return _CHRF._extract_corpus_statistics([output], [[each] for each in references])[0]


def chrf_of(counts: Float[np.ndarray, "*sets 18"], beta: float = 2) -> Float[np.ndarray, "*sets"]:
    """sacrebleu's chrF for many sets at once: F2 of the mean n-gram precision and recall."""
    made, wanted, matched = (counts[..., part::3] for part in range(3))
    orders = np.maximum(((made > 0) & (wanted > 0)).sum(-1), 1)
    precision, recall = ((matched / np.maximum(n, 1)).sum(-1) / orders for n in (made, wanted))
    weighted = np.maximum(beta**2 * precision + recall, np.finfo(float).tiny)
    return 100 * (1 + beta**2) * precision * recall / weighted
