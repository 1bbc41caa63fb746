"""Finds a control: measures each language, derives its edit, and tunes what was not given."""

import dataclasses
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from langdims_jax.data.languages import language_code, language_name
from langdims_jax.errors import InputError
from langdims_jax.metrics.identification import load_identifier
from langdims_jax.runtime.decoding import PAPER_DECODING
from langdims_jax.runtime.model import LanguageModel
from langdims_jax.runtime.outputs import (
    digest,
    exclusive,
    has_content,
    require_same_settings,
    versions,
)
from langdims_jax.steering import tuning
from langdims_jax.steering.candidates import Candidates, default_anchor, default_k
from langdims_jax.steering.control import Control, LanguageControl, load_control, model_record
from langdims_jax.steering.evidence import Evidence
from langdims_jax.steering.grid import Cell, Grid
from langdims_jax.steering.methods import derive
from langdims_jax.steering.recipe import METHODS, Recipe
from langdims_jax.steering.sentences import CorpusLike, Sentences, language_codes, open_corpus
from langdims_jax.steering.trials import Runner

_ALPHAS_FOR_ONE_LAYER, _SETTINGS_TRIED = 7, 15
logger = logging.getLogger(__name__)


class Search:
    """A checked plan to find a control. Making one loads no weights."""

    def __init__(
        self, model: LanguageModel, corpus: CorpusLike, langs: str | Sequence[str], recipe: Recipe
    ) -> None:
        self._model, self.codes = model, language_codes(langs)
        self._corpus = open_corpus(corpus, self.codes, recipe, [recipe.method])
        self.recipe = recipe = self._complete(recipe)
        self._candidates = Candidates(model.config, _as_grid(recipe), recipe, self.codes)
        self._contests = {contest.lang: contest for contest in self._candidates.contests}

        aligned = recipe.setting == "parallel"
        sentences = Sentences(model, self._corpus, recipe, aligned, recipe.needs_tuning)
        self._evidence = Evidence(model, sentences, recipe, self.codes, [recipe.method])
        self._runner = Runner(self._evidence, PAPER_DECODING)
        self.settings = {
            **dataclasses.asdict(recipe),
            "langs": self.codes,
            "corpus": digest({code: self._draw(self._contests[code]) for code in self.codes}),
            "model": model.checkpoint.fingerprint,
            "dtype": model.dtype.name,
        }

    def run(self, found: Control | None = None) -> Iterator[Control]:
        """Yields the control anew as each language is added to those already `found`."""
        recipe = self.recipe
        record = {"settings": self.settings, "files": self._corpus.origins, "versions": versions()}
        control = found or Control(
            {},
            model_record(self._model),
            recipe.site,
            recipe.positions,
            record,
            recipe.edits_first_token(recipe.method),
        )
        for code in self.codes:
            if code not in control.languages:
                languages = {**control.languages, code: self._find(code)}
                control = dataclasses.replace(control, languages=languages)
                yield control

    def run_to_file(self, path: Path) -> Control:
        """Saves after each language, and takes up a file that the same search began."""
        with exclusive(path):
            found = load_control(path) if has_content(path) else None
            if found:
                # A version 1 file records fewer choices; it was made with the others' defaults.
                stored = dataclasses.asdict(Recipe()) | found.record.get("settings", {})
                require_same_settings(path, stored, self.settings)
            for control in self.run(found):
                control.save(path)
            return load_control(path)

    def _complete(self, recipe: Recipe) -> Recipe:
        config, method = self._model.config, METHODS[recipe.method]
        source = language_code(recipe.source_lang)
        setting = recipe.setting or ("parallel" if self._corpus.has(source) else "monolingual")
        if setting == "parallel" and not self._corpus.has(source):
            raise InputError(f"The parallel setting needs {language_name(source)} in the corpus.")
        if setting == "parallel" and recipe.anchor is not None:
            raise InputError("An anchor belongs to the monolingual setting; ask for that setting.")
        filled: dict[str, Any] = {"setting": setting, "source_lang": source}
        if recipe.k is None and not method.on_neurons:
            filled["k"] = default_k(config)
        if recipe.anchor is None and setting == "monolingual":
            filled["anchor"] = default_anchor(config)
        for axis in {"layer", "alpha", "k", "anchor"}.difference(method.axes):
            if getattr(recipe, axis) is not None:
                logger.warning("The method %s has no %s; it is not used.", recipe.method, axis)
            filled[axis] = None
        return dataclasses.replace(recipe, **filled)

    def _draw(self, contest: Cell) -> list[Any]:
        """Checks a language's sentences, and returns them: measured ones, then held-out ones."""
        measured = list(self._evidence.draw(contest).values())
        held = self._evidence.sentences.held_out(contest.lang, self.recipe.seed)
        if held:
            load_identifier(None).label(contest.lang)
        self._runner.encode(contest, held)
        sources, references = [each.source for each in held], [each.reference for each in held]
        padding = [None] * (2 - len(measured))  # the layout that stored digests have
        return [
            *measured,
            *padding,
            sources,
            references if self._evidence.sentences.aligned else None,
        ]

    def _find(self, code: str) -> LanguageControl:
        cells = self._candidates.cells(self._contests[code], self._evidence)
        if not self.recipe.needs_tuning:
            return derive(self._evidence, cells[0])

        held = self._evidence.sentences.held_out(code, self.recipe.seed)
        # Only its reference's length limits an output.
        decoding = dataclasses.replace(PAPER_DECODING, max_new_tokens=self._model.config.context)
        best, result = tuning.tune(
            Runner(self._evidence, decoding),
            cells,
            tuning.with_references(self._runner, code, held),
        )
        result["references"] = "model" if held[0].reference is None else "corpus"
        if not result["works"]:
            logger.warning(
                "No setting works for %s: at best %.0f%% of outputs were usable, with quality %.1f "
                "(chance %.1f). That setting is kept, marked as not working. Try another template, "
                "another k or a model that knows the language better.",
                language_name(code),
                *(result[key] for key in ("usable", "quality", "chance")),
            )
        return dataclasses.replace(derive(self._evidence, best), tuning=result)


def _as_grid(recipe: Recipe) -> Grid:
    prefix = "neuron_" if METHODS[recipe.method].on_neurons else ""
    axes = {f"{prefix}ks": "k", f"{prefix}alphas": "alpha", "layers": "layer", "anchors": "anchor"}
    return Grid(
        methods=[recipe.method],
        settings=[recipe.setting or ""],
        select=recipe.needs_tuning,
        budget=_SETTINGS_TRIED if recipe.layer is None else _ALPHAS_FOR_ONE_LAYER,
        **{axis: getattr(recipe, name) for axis, name in axes.items()},
    )


def find_control(
    model: LanguageModel,
    corpus: CorpusLike,
    langs: str | Sequence[str],
    recipe: Recipe | None = None,
) -> Control:
    """Finds what steers the model into each of `langs`.

    Args:
        corpus: a folder, a table, "sample", "flores200", or a mapping from language to sentences.
        recipe: the method and its choices. Layer and alpha are tuned unless it gives them.
    """
    *_, control = Search(model, corpus, langs, recipe or Recipe()).run()
    return control
