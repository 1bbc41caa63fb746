"""Finds a control: measures each language, derives its edit, and tunes what was not given."""

import dataclasses
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from langdims_jax.data.languages import language_code, language_name
from langdims_jax.errors import InputError
from langdims_jax.runtime.model import LanguageModel
from langdims_jax.steering import tuning
from langdims_jax.steering.candidates import Candidates, default_anchor, default_k
from langdims_jax.steering.control import Control, LanguageControl, load_control, model_record
from langdims_jax.steering.evidence import Evidence
from langdims_jax.steering.grid import Cell, Grid
from langdims_jax.steering.methods import derive
from langdims_jax.steering.recipe import AUTO, METHODS, Recipe
from langdims_jax.steering.sentences import CorpusLike, Sentences, language_codes, open_for_search
from langdims_jax.steering.trials import Runner
from langdims_jax.store.files import has_content, remove_drafts
from langdims_jax.store.identity import digest, versions
from langdims_jax.store.record import exclusive

_ALPHAS_FOR_ONE_LAYER, _SETTINGS_TRIED, _DISTILLED_ALPHAS = 7, 15, 3
_FIRST_LOOK = 5  # settings of the paper's method that compete with a distilled control
logger = logging.getLogger(__name__)


class Search:
    """A checked plan to find a control. Making one loads no weights."""

    def __init__(
        self, model: LanguageModel, corpus: CorpusLike, langs: str | Sequence[str], recipe: Recipe
    ) -> None:
        self._model, self.codes = model, language_codes(langs)
        self._corpus = open_for_search(corpus, self.codes, recipe)
        self._methods = self._possible(recipe)
        self.recipe = recipe = self._complete(recipe)
        self._candidates = {
            method: Candidates(model.config, _as_grid(recipe, method), recipe, self.codes)
            for method in self._methods
        }

        aligned = recipe.setting == "parallel"
        sentences = Sentences(model, self._corpus, recipe, aligned, recipe.needs_tuning)
        self._evidence = Evidence(model, sentences, recipe, self.codes, self._methods)
        self._runner = Runner(self._evidence, recipe.decoding)
        draws = {code: self._draw(self._contest(self._methods[-1], code)) for code in self.codes}
        settings = dataclasses.asdict(recipe) | {"langs": self.codes}
        settings["corpus"] = self._corpus.digest()
        self.identity = model.identify(settings, former={"corpus": digest(draws)})

    def run(self, found: Control | None = None) -> Iterator[Control]:
        """Yields the control anew as each language is added to those already `found`."""
        recipe = self.recipe
        record = {"settings": self.identity.settings, "files": self._corpus.origins}
        record["versions"] = versions()
        control = found or Control(
            {},
            model_record(self._model),
            recipe.site,
            recipe.positions,
            record,
            recipe.edits_first_token(self._methods[0]),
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
                self.identity.require_same(path, stored)
            remove_drafts(path)
            for control in self.run(found):
                control.save(path)
            return load_control(path)

    def _possible(self, recipe: Recipe) -> list[str]:
        """The paper's method needs sentences in the targets, and distilling needs sources."""
        if len(methods := recipe.methods) == 1:
            if recipe.method == AUTO and (given := recipe.paper_choices):
                logger.info("The method is paper, since distilling has no %s.", given[0])
            return methods
        if not (missing := [code for code in self.codes if not self._corpus.has(code)]):
            return methods
        names = ", ".join(map(language_name, missing))
        if not self._corpus.has(source := language_code(recipe.source_lang)):
            raise InputError(f"The corpus has no {names}, and no {language_name(source)} either.")
        logger.info("The corpus has no %s, so controls are distilled from the model alone.", names)
        return ["distilled"]

    def _complete(self, recipe: Recipe) -> Recipe:
        config, name, corpus = self._model.config, self._methods[-1], self._corpus
        method, source = METHODS[name], language_code(recipe.source_lang)
        is_parallel = recipe.task != "chat" and all(map(corpus.has, [source, *self.codes]))
        setting = recipe.setting or ("parallel" if is_parallel else "monolingual")
        if setting == "parallel" and (
            missing := [x for x in (source, *self.codes) if not corpus.has(x)]
        ):
            raise InputError(
                f"The parallel setting needs {language_name(missing[0])} in the corpus."
            )
        if setting == "parallel" and recipe.anchor is not None:
            raise InputError("An anchor belongs to the monolingual setting; ask for that setting.")
        filled: dict[str, Any] = {"setting": setting, "source_lang": source}
        filled["method"] = AUTO if self._methods[1:] else name
        if recipe.k is None and not method.on_neurons:
            filled["k"] = default_k(config)
        if recipe.anchor is None and setting == "monolingual":
            filled["anchor"] = default_anchor(config)
        if "distilled" in self._methods and setting == "monolingual" and corpus.has(source):
            count = len(set(corpus[source]))
            spare = max(count - recipe.sentences, count // 4, 1)
            filled["tuning_sentences"] = min(recipe.tuning_sentences, spare)
        for axis in {"layer", "alpha", "k", "anchor"}.difference(method.axes):
            if getattr(recipe, axis) is not None:
                logger.warning("The method %s has no %s; it is not used.", name, axis)
            filled[axis] = None
        return dataclasses.replace(recipe, **filled)

    def _contest(self, method: str, code: str) -> Cell:
        return next(each for each in self._candidates[method].contests if each.lang == code)

    def _draw(self, contest: Cell) -> list[Any]:
        """Checks a language's sentences, and returns them: measured ones, then held-out ones."""
        measured = list(self._evidence.draw(contest).values())
        held = self._evidence.sentences.held_out(contest.lang, self.recipe.seed)
        if held or "distilled" in self._methods:
            self._evidence.judge(contest.lang)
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
        cells, *rivals = (
            self._candidates[method].cells(self._contest(method, code), self._evidence)
            for method in self._methods
        )
        if not self.recipe.needs_tuning:
            return derive(self._evidence, cells[0])

        held = self._evidence.sentences.held_out(code, self.recipe.seed)
        examples, runner = tuning.with_references(self._runner, code, held), self._runner
        if self.recipe.task != "chat":  # only its reference's length limits a translation
            most = self._model.config.context
            runner = Runner(
                self._evidence, dataclasses.replace(runner.decoding, max_new_tokens=most)
            )
        first_look = [cell for rival in rivals for cell in rival[:_FIRST_LOOK]]
        best, result = tuning.tune(runner, cells + first_look, examples)
        if rivals and (best in first_look or not result["works"]):
            best, result = tuning.tune(runner, cells[:1] + rivals[0], examples)
        result["references"] = "model" if held[0].reference is None else "corpus"
        result["identifier"] = self._evidence.judge(code).identifier.name
        if not result["works"]:
            logger.warning(
                "No setting works for %s: at best %.0f%% of outputs were usable, with quality %.1f "
                "(chance %.1f). That setting is kept, marked as not working. Try another template, "
                "another k or a model that knows the language better.",
                language_name(code),
                *(result[key] for key in ("usable", "quality", "chance")),
            )
        return dataclasses.replace(derive(self._evidence, best), tuning=result)


def _as_grid(recipe: Recipe, method: str) -> Grid:
    budget = _SETTINGS_TRIED if recipe.layer is None else _ALPHAS_FOR_ONE_LAYER
    prefix = "neuron_" if METHODS[method].on_neurons else ""
    axes = {f"{prefix}ks": "k", f"{prefix}alphas": "alpha", "layers": "layer", "anchors": "anchor"}
    return Grid(
        methods=[method],
        settings=[recipe.setting or ""],
        select=recipe.needs_tuning,
        budget=_DISTILLED_ALPHAS if method == "distilled" else budget,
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
            For the chat task it holds prompts, or is "questions".
        recipe: the method and its choices. By default the best method is chosen.
            Layer and alpha are tuned unless it gives them.
    """
    *_, control = Search(model, corpus, langs, recipe or Recipe()).run()
    return control
