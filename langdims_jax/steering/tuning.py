"""Tunes layer and alpha on held-out sentences, dropping poor settings early.

A setting's quality is the mean chrF of its outputs, in which an output counts as zero if it is in
another language, loops, copies its source, is far too short or does not end.
"""

import dataclasses
import logging
import math
import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Int

from langdims_jax.metrics.scores import is_usable, sentence_chrf
from langdims_jax.runtime.decoding import PAPER_DECODING
from langdims_jax.runtime.model import LanguageModel
from langdims_jax.steering.control import Control
from langdims_jax.steering.edits import Steering
from langdims_jax.steering.generation import Job, generate
from langdims_jax.steering.recipe import Recipe
from langdims_jax.steering.statistics import Statistics
from langdims_jax.steering.templates import fill_template

# Likeliest first, which settles ties. At strength 1 the values written are as large as the mean
# that the layer itself has on those dimensions.
_DEPTHS = (0.66, 0.72, 0.59, 0.78, 0.53)
_STRENGTHS = (1.0, 1.4, 0.7)
_MORE_STRENGTHS = (1.2, 0.85, 2.0, 0.5)
# Each round: the share of the sentences that has been seen, and the share of settings that go on.
_ROUNDS = ((0.2, 0.45), (0.45, 0.4), (1.0, 1.0))
_WORKING_SHARE = 50  # percent of outputs that must be usable
_WORKING_MARGIN = 2  # chrF points above chance

logger = logging.getLogger(__name__)


@dataclasses.dataclass
class _Trial:
    steering: Steering
    outputs: list[str] = dataclasses.field(default_factory=list)
    chrfs: list[float | None] = dataclasses.field(default_factory=list)  # None if unusable

    @property
    def quality(self) -> float:
        return statistics.fmean(chrf or 0 for chrf in self.chrfs)

    def summary(self) -> dict[str, Any]:
        return {
            "layer": self.steering.layer,
            "alpha": self.steering.alpha,
            "quality": self.quality,
            "usable": 100 * statistics.fmean(chrf is not None for chrf in self.chrfs),
            "sentences": len(self.chrfs),
        }


def candidates(
    code: str, stats: Statistics, indices: Int[np.ndarray, " k"], recipe: Recipe
) -> list[Steering]:
    """The settings worth trying, within what the recipe fixes."""
    depth = len(stats.means) - 1
    # An edit after the last block would reach no later token through attention.
    usual = [max(1, min(round(share * depth), depth - 1)) for share in _DEPTHS]
    layers = list(dict.fromkeys(usual)) if recipe.layer is None else [recipe.layer]
    if recipe.alpha is not None:
        return [Steering(code, layer, recipe.alpha) for layer in layers]
    strengths = _STRENGTHS + (_MORE_STRENGTHS if len(layers) == 1 else ())
    ratios = np.linalg.norm(stats.means[:, indices], axis=1) / np.linalg.norm(stats.final[indices])
    return [
        Steering(code, layer, float(f"{strength * ratios[layer]:.3g}"))
        for strength in strengths
        for layer in layers
    ]


def own_translations(
    model: LanguageModel, sources: Sequence[str], code: str, recipe: Recipe
) -> list[str]:
    """References for a corpus without any: the model's answers when the language is named.

    Where that fails the source stands in, since at least its names and numbers should carry over.
    """
    prompts = [fill_template(recipe.named_template, source, code) for source in sources]
    outputs = generate(model, prompts, decoding=PAPER_DECODING, chat=recipe.chat)
    return [
        output.strip() if is_usable(output, code, source) else source
        for output, source in zip(outputs, sources, strict=True)
    ]


def tune(
    model: LanguageModel,
    control: Control,
    settings: Sequence[Steering],
    pairs: Sequence[tuple[str, str]],
    recipe: Recipe,
) -> dict[str, Any]:
    """The best setting's figures, whether it works, and under "trials" every setting's figures."""
    trials = alive = [_Trial(steering) for steering in settings]
    seen = 0
    for share, kept in _ROUNDS:
        fresh = pairs[seen : math.ceil(share * len(pairs))]
        logger.info("Trying %d settings on %d sentences", len(alive), len(fresh))
        _run(model, control, alive, fresh, recipe)
        alive = sorted(alive, key=lambda trial: -trial.quality)[: math.ceil(kept * len(alive))]
        seen += len(fresh)

    best = alive[0]
    result = best.summary()
    chance, beaten = _against_chance(best, [reference for _, reference in pairs])
    works = beaten and result["usable"] >= _WORKING_SHARE
    return result | {"chance": chance, "works": works, "trials": [t.summary() for t in trials]}


def _against_chance(trial: _Trial, references: Sequence[str]) -> tuple[float, bool]:
    """The quality against other sentences' references, and whether the trial clearly beats it.

    Fluent text about something else earns a fair chrF, as does gibberish of the right syllables.
    """
    if len(references) < 2:
        return 0.0, False
    chances, margins = np.zeros((2, len(references)))
    for index, (output, chrf) in enumerate(zip(trial.outputs, trial.chrfs, strict=True)):
        if chrf is not None:
            others = [*references[index + 1 :], *references[:index]][:8]
            chances[index] = statistics.fmean(sentence_chrf(output, other) for other in others)
            margins[index] = chrf - chances[index]
    error = margins.std(ddof=1) / math.sqrt(len(margins))
    return float(chances.mean()), bool(margins.mean() > max(_WORKING_MARGIN, 2 * error))


def _run(
    model: LanguageModel,
    control: Control,
    trials: Sequence[_Trial],
    pairs: Sequence[tuple[str, str]],
    recipe: Recipe,
) -> None:
    cells = [(trial, source, reference) for source, reference in pairs for trial in trials]
    job = Job(
        model,
        [fill_template(recipe.template, source, trial.steering.lang) for trial, source, _ in cells],
        control,
        [trial.steering for trial, _, _ in cells],
        PAPER_DECODING,
        chat=recipe.chat,
    )
    # Loops would take most of the time, so an output gets twice its reference's length to end.
    lengths = map(len, model.tokenizer.encode([reference for _, _, reference in cells]))
    job.requests = [
        request._replace(max_new_tokens=2 * length + 8)
        for request, length in zip(job.requests, lengths, strict=True)
    ]
    for (trial, source, reference), done in zip(cells, sorted(job.run()), strict=True):
        usable = done.ended and is_usable(done.text, trial.steering.lang, source, reference)
        trial.outputs.append(done.text)
        trial.chrfs.append(sentence_chrf(done.text, reference) if usable else None)
