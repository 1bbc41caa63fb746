"""Finds a control: measures each language, picks its dimensions, and tunes what was not given."""

import dataclasses
import functools
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from langdims_jax.data.corpus import Corpus, read_corpus
from langdims_jax.data.downloads import SAMPLE
from langdims_jax.data.languages import ENGLISH, language_code, language_name
from langdims_jax.errors import InputError, require_range
from langdims_jax.metrics.identification import load_identifier
from langdims_jax.runtime.model import LanguageModel
from langdims_jax.runtime.outputs import (
    digest,
    exclusive,
    has_content,
    require_same_settings,
    versions,
)
from langdims_jax.steering import tuning
from langdims_jax.steering.control import Control, LanguageControl, load_control, model_record
from langdims_jax.steering.dimensions import massive_dimensions, top_dimensions
from langdims_jax.steering.recipe import Recipe
from langdims_jax.steering.statistics import Statistics, measure
from langdims_jax.steering.templates import fill_template

CorpusLike = str | os.PathLike[str] | Corpus | Mapping[str, Sequence[str]]
Item = TypeVar("Item")
Tokens = tuple[tuple[int, ...], ...]
logger = logging.getLogger(__name__)


class _Sample(NamedTuple):
    """The sentences drawn for one language."""

    target: Tokens
    english: Tokens | None
    sources: list[str]  # held out
    references: list[str] | None


class Search:
    """A checked plan to find a control. Making one loads no weights."""

    def __init__(
        self, model: LanguageModel, corpus: CorpusLike, langs: Sequence[str], recipe: Recipe
    ) -> None:
        self.codes = list(dict.fromkeys(map(language_code, langs)))
        if not self.codes:
            raise InputError("No language was given.")
        self._model, self._corpus = model, _as_corpus(corpus, self.codes)
        self._has_english = ENGLISH in self._corpus.lines and bool(self._corpus[ENGLISH])
        self.recipe = self._complete(recipe)
        self._samples = {code: self._draw(code) for code in self.codes}
        self._measure = functools.cache(functools.partial(measure, model))
        self.settings = {
            **dataclasses.asdict(self.recipe),
            "langs": self.codes,
            "corpus": digest(self._samples),
            "model": model.checkpoint.fingerprint,
            "dtype": model.dtype.name,
        }

    def run(self, found: Control | None = None) -> Iterator[Control]:
        """Yields the control anew as each language is added to those already `found`."""
        record = {"settings": self.settings, "files": self._corpus.origins, "versions": versions()}
        control = found or Control(
            {}, model_record(self._model), positions=self.recipe.positions, record=record
        )
        for code in self.codes:
            if code not in control.languages:
                languages = {**control.languages, code: self._find(code, control)}
                control = dataclasses.replace(control, languages=languages)
                yield control

    def run_to_file(self, path: Path) -> Control:
        """Saves after each language, and takes up a file that the same search began."""
        with exclusive(path):
            found = load_control(path) if has_content(path) else None
            if found:
                require_same_settings(path, found.record.get("settings", {}), self.settings)
            for control in self.run(found):
                control.save(path)
            return load_control(path)

    def _complete(self, recipe: Recipe) -> Recipe:
        config = self._model.config
        setting = recipe.setting or ("parallel" if self._has_english else "monolingual")
        if setting == "parallel" and not self._has_english:
            raise InputError("The parallel setting needs English in the corpus.")
        if setting == "parallel" and ENGLISH in self.codes:
            raise InputError("The parallel setting compares with English; leave it out of langs.")
        if setting == "parallel" and recipe.anchor is not None:
            raise InputError("An anchor belongs to the monolingual setting; ask for that setting.")
        k = max(1, config.width // 10) if recipe.k is None else recipe.k
        anchor = recipe.anchor
        if setting == "monolingual" and anchor is None:
            anchor = 5 * config.layers // 8
        require_range("k", k, 1, config.width)
        require_range("layer", recipe.layer or 0, 0, config.layers)
        require_range("anchor", anchor or 0, 0, config.layers - 1)
        return dataclasses.replace(recipe, setting=setting, k=k, anchor=anchor)

    def _draw(self, code: str) -> _Sample:
        recipe, corpus, references, english = self.recipe, self._corpus, None, None
        if recipe.setting == "parallel":
            pairs, held = self._split(corpus.pairs(ENGLISH, code), code)
            target = self._encode([sentence for _, sentence in pairs], code)
            english = self._encode([sentence for sentence, _ in pairs], ENGLISH)
            sources, references = [source for source, _ in held], [text for _, text in held]
        else:
            sentences = self._shuffled(corpus[code])[: recipe.sentences]
            target, sources = self._encode(sentences, code), []
            if recipe.needs_tuning:
                prompts = corpus if self._has_english else read_corpus(SAMPLE, [ENGLISH])
                sources = self._shuffled(prompts[ENGLISH])[-recipe.tuning_sentences :]
        if sources:
            load_identifier(None).label(code)
            prompts_to_check = [fill_template(recipe.template, source, code) for source in sources]
            self._model.encode(prompts_to_check, recipe.chat)
        return _Sample(target, english, sources, references)

    def _shuffled(self, items: Sequence[Item]) -> list[Item]:
        """Without repeats, so that a held-out sentence is never also measured."""
        unique = list(dict.fromkeys(items))
        return [unique[i] for i in np.random.default_rng(self.recipe.seed).permutation(len(unique))]

    def _split(self, items: Sequence[Item], code: str) -> tuple[list[Item], list[Item]]:
        """Sentences to measure and to hold out. A small corpus gives up a quarter for tuning."""
        recipe, items = self.recipe, self._shuffled(items)
        if not recipe.needs_tuning:
            return items[: recipe.sentences], []
        held = min(recipe.tuning_sentences, max(len(items) - recipe.sentences, len(items) // 4))
        if not held:
            raise InputError(
                f"{len(items)} {language_name(code)} sentence pairs are too few to hold some out "
                "for tuning. Add more, or give both layer and alpha."
            )
        return items[:-held][: recipe.sentences], items[-held:]

    def _encode(self, sentences: Sequence[str], code: str) -> Tokens:
        origin = self._corpus.origins.get(code, f"The {language_name(code)} corpus")
        encoded = self._model.encode(sentences, places=[origin] * len(sentences))
        if not (usable := tuple(tuple(tokens) for tokens in encoded if len(tokens) > 1)):
            raise InputError(f"{origin} has no usable sentence of two or more tokens.")
        return usable

    def _find(self, code: str, control: Control) -> LanguageControl:
        recipe, sample = self.recipe, self._samples[code]
        logger.info("Measuring %d %s sentences", len(sample.target), language_name(code))
        stats: Statistics = self._measure(sample.target)
        if sample.english:
            english = self._measure(sample.english)
            baseline, first_token = english.final, (stats.first_token + english.first_token) / 2
        else:
            baseline, first_token = stats.means[recipe.anchor], stats.first_token
        barred = massive_dimensions(first_token)
        assert recipe.k is not None
        indices = top_dimensions(stats.final - baseline, recipe.k, barred)
        language = LanguageControl(
            indices, stats.final[indices], recipe.layer or 0, recipe.alpha or 0.0, barred.tolist()
        )
        if not recipe.needs_tuning:
            return language

        references = sample.references or tuning.own_translations(
            self._model, sample.sources, code, recipe
        )
        result = tuning.tune(
            self._model,
            dataclasses.replace(control, languages={code: language}),
            tuning.candidates(code, stats, indices, recipe),
            list(zip(sample.sources, references, strict=True)),
            recipe,
        )
        result["references"] = "corpus" if sample.references else "model"
        if not result["works"]:
            logger.warning(
                "No setting works for %s: at best %.0f%% of outputs were usable, with quality %.1f "
                "(chance %.1f). That setting is kept, marked as not working. Try another template, "
                "another k or a model that knows the language better.",
                language_name(code),
                *(result[key] for key in ("usable", "quality", "chance")),
            )
        return dataclasses.replace(
            language, layer=result["layer"], alpha=result["alpha"], tuning=result
        )


def _as_corpus(corpus: CorpusLike, codes: Sequence[str]) -> Corpus:
    if isinstance(corpus, Mapping):
        corpus = Corpus({language_code(lang): lines for lang, lines in corpus.items()})
    elif not isinstance(corpus, Corpus):
        return read_corpus(corpus, codes, optional=[ENGLISH])
    if missing := [code for code in codes if code not in corpus.lines]:
        raise InputError(f"The corpus has no {', '.join(map(language_name, missing))}.")
    return corpus


def find_control(
    model: LanguageModel,
    corpus: CorpusLike,
    langs: str | Sequence[str],
    recipe: Recipe | None = None,
) -> Control:
    """Finds the dimensions of each of `langs`, and how to overwrite them.

    Args:
        corpus: a folder, a table, "sample", "flores200", or a mapping from language to sentences.
        recipe: the method's choices. Layer and alpha are tuned unless it gives them.
    """
    langs = langs.split(",") if isinstance(langs, str) else langs
    *_, control = Search(model, corpus, langs, recipe or Recipe()).run()
    return control
