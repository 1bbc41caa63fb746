"""Scores a model's translations beside baselines that need no model."""

from collections.abc import Mapping, Sequence

import numpy as np

from langdims_jax.finetune.data.lexicon import Lexicon
from langdims_jax.finetune.data.pairs import Pair
from langdims_jax.metrics.intervals import Bootstrap
from langdims_jax.metrics.scores import character_counts, chrf_of
from langdims_jax.metrics.translation import LABELS, Scorer, translation_scores
from langdims_jax.store.files import Fields

_CELLS = 20_000_000  # similarities that are held at once


def nearest_pairs(train: Sequence[Pair], sources: Sequence[str]) -> list[tuple[Pair, float]]:
    """The pair whose source has the highest TF-IDF cosine on 1 to 3 characters, and that cosine."""
    from sklearn.feature_extraction.text import TfidfVectorizer  # a second to import

    vectorizer = TfidfVectorizer(analyzer="char", ngram_range=(1, 3), dtype=np.float32)
    known = vectorizer.fit_transform(pair.source for pair in train).T.tocsr()
    asked, step = vectorizer.transform(sources), max(1, _CELLS // len(train))
    blocks = ((asked[n : n + step] @ known).toarray() for n in range(0, len(sources), step))
    return [(train[row.argmax()], float(row.max())) for block in blocks for row in block]


def chrf_draws(pairs: Sequence[Pair], texts: Sequence[str]) -> Bootstrap:
    counts = (np.array(character_counts(x, y.target)) for x, y in zip(texts, pairs, strict=True))
    rows = zip((pair.source for pair in pairs), counts, strict=True)
    return Bootstrap(rows, lambda totals: {"chrf": chrf_of(totals)})


def evaluate(
    test: Sequence[Pair], outputs: Mapping[str, Sequence[str]], lang: str, lexicon: Lexicon | None
) -> Fields:
    """Each system's scores with 95% intervals, and the model's paired lead in chrF."""
    scorer = Scorer(lang, [pair.target for pair in test])

    def hits(source: str, output: str) -> tuple[int, int]:
        return lexicon.count_hits(source, output) if lexicon else (0, 0)

    found, terms = np.sum([hits(*pair) for pair in test], axis=0).tolist()
    names = [name for name in LABELS if terms or name != "terms"]
    draws = {
        system: Bootstrap(
            (
                (source, scorer.counts(output, reference, hits(source, output)))
                for (source, reference), output in zip(test, texts, strict=True)
            ),
            translation_scores,
        )
        for system, texts in outputs.items()
    }
    return {
        "n": len(test),
        "scores": {
            system: {name: each.estimate(name)._asdict() for name in names}
            for system, each in draws.items()
        },
        "chrf_lead": {
            system: draws["model"].lead_over(each, "chrf")._asdict()
            for system, each in draws.items()
            if system != "model"
        },
        "terms": {"in_sources": terms, "in_references": found},
        "signatures": scorer.signatures,
    }
