"""What the methods measure on a corpus. Each measurement is made once, when it is first needed."""

import contextlib
import functools
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
from jaxtyping import Float, Int

from langdims_jax.data.languages import ENGLISH, language_code, language_name
from langdims_jax.errors import InputError, require_range
from langdims_jax.metrics.scores import Judge
from langdims_jax.runtime import hosts
from langdims_jax.runtime.model import LanguageModel
from langdims_jax.runtime.reading import require_finite
from langdims_jax.steering.dimensions import massive_dimensions
from langdims_jax.steering.distilling import Distiller
from langdims_jax.steering.grid import Cell
from langdims_jax.steering.lessons import Lesson, gather_lessons, prompts_of
from langdims_jax.steering.neurons import PerNeuron, measure_neurons
from langdims_jax.steering.recipe import METHODS, Recipe
from langdims_jax.steering.sentences import KOJIMA_LANGUAGES, Sentences, Tokens
from langdims_jax.steering.statistics import Statistics, measure
from langdims_jax.store.files import write_atomically
from langdims_jax.store.identity import digest

Arrays = dict[str, np.ndarray]
logger = logging.getLogger(__name__)


class Means(NamedTuple):
    target: Statistics
    source: Statistics | None  # None if the method needs only the target language
    barred: Int[np.ndarray, " barred"]

    def difference(self, anchor: int | None) -> Float[np.ndarray, " width"]:
        """What the paper's method ranks dimensions by: monolingual if there is an anchor."""
        if anchor is None:
            assert self.source
            return self.target.final - self.source.final
        # Middle layers are English-like, so steering into English takes the source's dimensions.
        foreign = self.source or self.target
        return foreign.final - foreign.means[anchor]


class Evidence:
    """With a `folder`, measurements outlive the process."""

    def __init__(
        self,
        model: LanguageModel,
        sentences: Sentences,
        recipe: Recipe,
        codes: Sequence[str],
        methods: Sequence[str],
        folder: Path | None = None,
        lid_model: str | None = None,
    ) -> None:
        if model.config.parallel_block and "pre_mlp" in (recipe.site, recipe.final_site):
            raise InputError("This model runs attention and MLP side by side, so has no pre_mlp.")
        for dimension in recipe.barred or ():
            require_range("A barred dimension", dimension, 0, model.config.width - 1)
        self.model, self.sentences, self.recipe = model, sentences, recipe
        self._codes, self._ranks, self._folder = codes, "kojima" in methods, folder
        self._statistics = functools.cache(self._measure_statistics)
        self._neurons = functools.cache(self._measure_neurons)
        self._lessons = functools.cache(self._gather_lessons)
        self.distilled = functools.cache(self._distil)
        self.judge = functools.cache(
            lambda code: Judge(code, sentences.corpus.lines.get(code, ()), lid_model)
        )

    def draw(self, cell: Cell) -> dict[str, Tokens]:
        """The sentences that a cell's method reads, the target's first. It loads no weights."""
        if cell.seed is None or cell.sentences is None:
            return {}
        sentences, code, source = self.sentences, cell.lang, self.sentences.source
        if cell.method == "distilled":
            examples = sentences.lessons(code, cell.seed, cell.sentences)
            plain, named = (
                prompts_of(self.model, self.recipe, code, examples, x) for x in (False, True)
            )
            return {code: tuple(map(tuple, named)), "student": tuple(map(tuple, plain))}
        if METHODS[cell.method].on_neurons:
            if not (others := self._contrast(code)):
                raise InputError(
                    f"The neuron methods tell {language_name(code)} from other languages. Name "
                    "some of the corpus in contrast_langs."
                )
        elif cell.setting == "monolingual" or (cell.method == "random" and not sentences.aligned):
            others = [self._require_source(cell)] if code == ENGLISH != source else []
        else:
            others = [self._require_source(cell)]
            if sentences.aligned:
                drawn = sentences.pairs(code, cell.seed, cell.sentences)
                return dict(zip((code, source), drawn, strict=True))
        return {each: sentences.alone(each, cell.seed, cell.sentences) for each in (code, *others)}

    def means(self, cell: Cell) -> Means:
        pooled = self.recipe.pools_first_token(cell.method)
        measured = [self._statistics(*drawn, pooled) for drawn in self.draw(cell).items()]
        barred = np.array(self.recipe.barred or (), int)
        if self.recipe.barred is None:
            barred = massive_dimensions(np.mean([each.first_token for each in measured], axis=0))
        return Means(measured[0], measured[1] if measured[1:] else None, barred)

    def neurons(self, cell: Cell, quantity: str) -> list[PerNeuron]:
        """A quantity of `measure_neurons`, for those of the cell's languages that have it."""
        measured = self._neurons(cell.sentences, cell.seed)
        names = (f"{code}.{quantity}" for code in self.draw(cell))
        return [measured[name] for name in names if name in measured]

    def _require_source(self, cell: Cell) -> str:
        source, name = self.sentences.source, language_name(self.sentences.source)
        user = f"The {cell.setting} setting" if cell.setting else f"The method {cell.method}"
        if not self.sentences.corpus.has(source):
            raise InputError(f"{user} needs {name} in the corpus.")
        if cell.lang == source:
            raise InputError(
                f"{user} compares with {name}; leave it out of langs, or name another source_lang."
            )
        return source

    def _contrast(self, code: str) -> list[str]:
        listed = self.recipe.contrast_langs
        if listed is None:
            usual = (self.sentences.source, *KOJIMA_LANGUAGES)
            listed = [each for each in usual if self.sentences.corpus.has(each)]
        return sorted(set(map(language_code, listed)) - {code})

    def _measure_statistics(self, code: str, tokens: Tokens, pool_first_token: bool) -> Statistics:
        def compute() -> Arrays:
            logger.info("Measuring %d %s sentences", len(tokens), language_name(code))
            return measure(self.model, tokens, pool_first_token)._asdict()

        stats = Statistics(**self._kept("means", [tokens, pool_first_token], compute))
        at_output = self.recipe.final_site == "residual"
        return stats._replace(final=stats.means[-1]) if at_output else stats

    def _measure_neurons(self, count: int, seed: int) -> Arrays:
        """One pass serves all targets, and any contrast language that later becomes one."""
        codes = sorted(set(self._codes).union(*map(self._contrast, self._codes)))
        contrasts = {code: others for code in codes if (others := self._contrast(code))}
        samples = {code: self.sentences.alone(code, seed, count) for code in codes}
        inputs = samples, contrasts if self._ranks else {}, self.recipe.pools_first_token("lape")
        return self._kept("neurons", inputs, lambda: measure_neurons(self.model, *inputs))

    @functools.cached_property
    def _distiller(self) -> Distiller:
        return Distiller(self.model)

    def _gather_lessons(self, count: int, seed: int) -> dict[str, list[Lesson]]:
        examples = {code: self.sentences.lessons(code, seed, count) for code in self._codes}
        return gather_lessons(self.model, self.recipe, examples, self.judge)

    def _distil(self, pattern: Cell) -> Arrays:
        def compute() -> Arrays:
            assert pattern.k and pattern.seed is not None
            lessons = self._lessons(pattern.sentences, pattern.seed)[pattern.lang]
            logger.info("Distilling %s from %d answers", language_name(pattern.lang), len(lessons))
            return self._distiller.fit(lessons, pattern.k, pattern.seed)

        return self._kept("distilled", [pattern, self.draw(pattern)], compute)

    def _kept(self, kind: str, inputs: Any, compute: Callable[[], Arrays]) -> Arrays:
        """Every host measures, and all use the first one's figures, which may differ by a bit."""

        def measured() -> Arrays:
            return {name: require_finite(x) for name, x in hosts.leaders(compute()).items()}

        if self._folder is None:
            return measured()
        model = self.model.checkpoint
        for fingerprint in (model.former_fingerprint, model.fingerprint):
            key = digest([fingerprint, self.model.dtype.name, inputs])
            path = self._folder / f"{kind}-{key}.safetensors"
            with contextlib.suppress(FileNotFoundError, safetensors.SafetensorError):
                return safetensors.numpy.load_file(path)
        write_atomically(path, safetensors.numpy.save(measured()))
        return safetensors.numpy.load_file(path)
