"""After training: chooses on the validation pairs what `translate` gives, and tests that."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy import stats

from langdims_jax.finetune import evaluation
from langdims_jax.finetune.data.pairs import Pair
from langdims_jax.finetune.data.reading import Data
from langdims_jax.finetune.draft.drafter import Drafter
from langdims_jax.finetune.training import BASELINES, DRAFT, GLOSS, NETWORK
from langdims_jax.finetune.translator.choice import CHOICE, Chosen, fit_confidence, sureness
from langdims_jax.finetune.translator.sheet import KNOWN
from langdims_jax.finetune.translator.translation import Translation
from langdims_jax.hardware.shared_output import pooled
from langdims_jax.metrics.scores import character_counts, chrf_of
from langdims_jax.runtime.translate.model import TranslationModel
from langdims_jax.store.files import Fields, write_csv, write_json
from langdims_jax.store.generations import read_generations, write_generations
from langdims_jax.store.identity import digest
from langdims_jax.store.journal import as_they_come

TRANSLATIONS = "validation.jsonl", "test.jsonl"
_SHOWN = 200  # test sentences that metrics.json holds, for the report
_MOST_KNOWN, _MOST_HALVED = 50_000, 300


def translate_to(path: Path, job: Translation) -> list[str]:
    """The network's own outputs, which are kept in `path`."""
    rows = [{"prompt": text} for text in job.texts]
    write_generations(path, rows, job.model.identify(job.network_settings), job.run_network, pooled)
    return [row["output"] for row in read_generations(path)]


def assess(data: Data, model: TranslationModel, folder: Path) -> Fields:
    """Writes the model's choice and outputs.csv, and returns the scores."""
    known = data.splits.train[:_MOST_KNOWN]
    as_they_come(folder / KNOWN).replace([pair._asdict() for pair in known])
    validation, test = (
        _Outputs(model, pairs, data.splits.train, folder / name)
        for pairs, name in zip(data.splits[1:], TRANSLATIONS, strict=True)
    )
    system, tried = _choose(validation)
    outputs = {"model": test.texts[system]} | {
        name: texts for name, texts in test.texts.items() if test.drafter or name != NETWORK
    }
    results = evaluation.evaluate(test.pairs, outputs, data.langs[1], data.lexicon)
    leads = results["chrf_lead"]
    lost_to = [name for name in BASELINES if name in leads and leads[name]["value"] < 0]
    line = fit_confidence(validation.sureness, validation.chrfs(system))
    choice = Chosen(system, data.langs, lost_to, line)
    write_json(folder / "model" / CHOICE, dataclasses.asdict(choice))

    others = [name for name in outputs if name not in ("model", "copy")]
    rows = [
        {"source": source, "reference": reference, "output": outputs["model"][n]}
        | {name: outputs[name][n] for name in others}
        for n, (source, reference) in enumerate(test.pairs)
    ]
    write_csv(folder / "outputs.csv", rows)
    return results | {
        "system": system,
        "validation_chrf": tried,
        "confidence": _tracking([*map(choice.expected_chrf, test.sureness)], test.chrfs(system)),
        "halved": _halved(test.drafter, test.pairs[:_MOST_HALVED]) if test.drafter else None,
        "test_set": digest(test.pairs),
        "examples": rows[:_SHOWN],
    }


class _Outputs:
    """Every system's translations of some pairs."""

    def __init__(
        self, model: TranslationModel, pairs: Sequence[Pair], train: Sequence[Pair], path: Path
    ) -> None:
        sources = [pair.source for pair in pairs]
        # A text that is over the model's length is cut, so that it cannot undo the training.
        job = Translation(model, sources, truncate=True)
        network, nearest = translate_to(path, job), evaluation.nearest_pairs(train, sources)
        self.pairs, self.drafter = pairs, job.preparation.drafter
        self.texts = {
            system: [str(job.output(n, output, system)) for n, output in enumerate(network)]
            for system in ((NETWORK, DRAFT, GLOSS) if self.drafter else (NETWORK,))
        } | {"nearest": [pair.target for pair, _ in nearest], "copy": sources}
        self.sureness = [sureness(x, y) for x, (_, y) in zip(job.drafts, nearest, strict=True)]

    def chrfs(self, system: str) -> list[float]:
        return chrf_of(_counts(self.texts[system], self.pairs)).tolist()


def _choose(validation: _Outputs) -> tuple[str, dict[str, float]]:
    """The draft stands unless another system leads it by a standard error, since there may be only
    twenty pairs. Returns each system's chrF too."""
    draws = {
        system: evaluation.chrf_draws(validation.pairs, texts)
        for system, texts in validation.texts.items()
    }
    scores = {system: each.estimate("chrf").value for system, each in draws.items()}
    if not validation.drafter:
        return NETWORK, scores
    leads = {x: draws[x].lead_over(draws[DRAFT], "chrf") for x in (NETWORK, GLOSS)}
    better = [x for x, (lead, low, high) in leads.items() if lead > (high - low) / (2 * 1.96)]
    return max(better, key=scores.__getitem__, default=DRAFT), scores


def _tracking(confidences: Sequence[float], chrfs: Sequence[float]) -> Fields | None:
    """How well the sheet's confidence follows chrF, or None if that cannot be said."""
    if len(chrfs) < 6 or min(len(set(confidences)), len(set(chrfs))) < 2:
        return None
    thirds = np.array_split(np.argsort(confidences, kind="stable"), 3)
    return {
        "spearman": float(stats.spearmanr(confidences, chrfs).statistic),
        "thirds": [
            {"confidence": np.take(confidences, x).mean(), "chrf": np.take(chrfs, x).mean()}
            for x in thirds
        ],
    }


def _halved(drafter: Drafter, pairs: Sequence[Pair]) -> dict[str, float]:
    """The chrF that the draft loses without half of each material: what doubling it has gained."""

    def score(variant: Drafter) -> float:
        texts = [variant.drafts(pair.source)[0].text for pair in pairs]
        return float(chrf_of(_counts(texts, pairs).sum(0)))

    known, whole = drafter.knowledge, score(drafter)
    fewer_words = dataclasses.replace(known, entries=dict([*known.entries.items()][::2]))
    return {
        "pairs": whole - score(drafter.knowing(pairs=known.pairs[::2])),
        "dictionary": whole - score(Drafter(fewer_words)),
    }


def _counts(texts: Sequence[str], pairs: Sequence[Pair]) -> np.ndarray:
    return np.array([character_counts(x, y.target) for x, y in zip(texts, pairs, strict=True)])
