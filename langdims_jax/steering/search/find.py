"""Finds a control: measures each language, derives its edit, and tunes what was not given."""

import contextlib
import dataclasses
import itertools
import logging
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from langdims_jax.data.corpus import Corpus
from langdims_jax.data.languages import language_code, language_name
from langdims_jax.errors import InputError, require_range
from langdims_jax.metrics.intervals import standard_error
from langdims_jax.models.decoder.config import DecoderConfig
from langdims_jax.runtime.model import LanguageModel
from langdims_jax.steering.control import Control, LanguageControl, load_control, model_record
from langdims_jax.steering.methods import built_in_names, get_method, versions_of
from langdims_jax.steering.recipe import AUTO, COST_SENTENCES, Recipe
from langdims_jax.steering.search.candidates import default_anchor, default_k
from langdims_jax.steering.search.choosing import VALIDATION, Bracket, against_chance, verdict
from langdims_jax.steering.search.corpora import CorpusLike, language_codes, open_for_search
from langdims_jax.steering.search.grid import Cell, Grid
from langdims_jax.steering.search.search import (
    GENERATIONS,
    MEASUREMENTS,
    Search,
    open_trials,
)
from langdims_jax.store.files import Fields, has_content, remove_drafts
from langdims_jax.store.identity import digest, versions
from langdims_jax.store.record import claim, exclusive

_ALPHAS_FOR_ONE_LAYER, _CELLS_TRIED = 7, 15
_FIRST_LOOK = 5  # cells of a rival method that compete with the favourite's
logger = logging.getLogger(__name__)


class ControlSearch(Search):
    """A search with no test set, whose winners make a control."""

    def __init__(
        self,
        model: LanguageModel,
        corpus: CorpusLike,
        langs: str | Sequence[str],
        recipe: Recipe,
        cost_sentences: int = COST_SENTENCES,
    ) -> None:
        require_range("cost_sentences", cost_sentences, 0)
        self._cost_sentences = cost_sentences
        corpus = open_for_search(corpus, codes := language_codes(langs), recipe)
        self._methods = methods = _possible(recipe, corpus, codes)
        recipe = _complete(recipe, methods, model.config, corpus, codes)
        grid, aligned = _as_grid(recipe, methods), recipe.setting == "parallel"
        super().__init__(model, corpus, codes, grid, recipe, recipe.decoding, aligned, grid.selects)
        if recipe.task != "chat":  # only its reference's length limits a translation
            patient = dataclasses.replace(recipe.decoding, max_new_tokens=model.config.context)
            self.maker = dataclasses.replace(self.maker, decoding=patient)
        draws = {
            code: self._check(max(self._contests(code), key=lambda x: len(x.kind.axes)))
            for code in codes
        }
        settings = dataclasses.asdict(recipe) | {"langs": codes, "corpus": corpus.digest()}
        settings |= versions_of(methods)
        self.identity = model.identify(settings, former={"corpus": digest(draws)})

    def run(self, folder: Path, found: Control | None = None) -> Iterator[Control]:
        """Yields the control anew as each language is added to those already `found`."""
        self.keep_in(open_trials(folder))
        site, positions, first_token, steer, _ = self.maker.placement
        record = {"settings": self.identity.settings, "files": self.draws.corpus.origins}
        record["versions"] = versions()
        first = get_method(self._methods[0]).takes_first_token(first_token)
        when = first, steer, self.maker.placement.protects
        control = found or Control({}, model_record(self.model), site, positions, record, *when)
        self.measure(x for x in self.candidates.contests if x.lang not in control.languages)
        for code in self.codes:
            if code not in control.languages:
                languages = {**control.languages, code: self._find(code)}
                control = dataclasses.replace(control, languages=languages)
                yield control

    def run_to_file(self, path: Path) -> Control:
        """Saves after each language. Until the last, trials and measurements lie beside it."""
        with exclusive(path):
            found = load_control(path) if has_content(path) else None
            if found:
                # A version 1 file records fewer choices; it was made with the others' defaults.
                stored = dataclasses.asdict(Recipe()) | found.record.get("settings", {})
                self.identity.require_same(path, stored)
            remove_drafts(path)
            folder = path.with_name(f"{path.name}.partial")
            trials, measured, record = (
                folder / x for x in (GENERATIONS, MEASUREMENTS, "find.json")
            )
            with claim(path, self.identity, record, [trials, measured]):
                for control in self.run(folder, found):
                    control.save(path)
                shutil.rmtree(measured, ignore_errors=True)
                trials.unlink(missing_ok=True)
                record.unlink()
            with contextlib.suppress(OSError):  # it is gone, or holds files of the user's
                folder.rmdir()
            return load_control(path)

    def _contests(self, code: str) -> list[Cell]:
        return [each for each in self.candidates.contests if each.lang == code]

    def _check(self, contest: Cell) -> list[Any]:
        """Returns a language's sentences in the layout of stored digests: measured, held out."""
        measured = list(self.measurements.draw(contest).values())
        held = self.held_out(contest.lang, self.recipe.seed)
        if held or contest.kind.self_taught:
            self.measurements.judge(contest.lang)
        self.maker.encode(contest, held)
        references = [each.reference for each in held] if self.draws.aligned else None
        return [*measured, *[None] * (2 - len(measured)), [x.source for x in held], references]

    def _find(self, code: str) -> LanguageControl:
        cells, *rivals = (
            self.candidates.cells(contest, self.measurements)[: contest.kind.most_tries]
            for contest in self._contests(code)
        )
        if not self.grid.selects:
            return self._with_cost(cells[0])
        first_look = [cell for rival in rivals for cell in rival[:_FIRST_LOOK]]
        best, result = self._tune(cells + first_look)
        if hopeful := [rival for rival in rivals if best in rival or not result["works"]]:
            tried = result["trials"]
            best, result = self._tune(list(itertools.chain(cells[:1], [best], *hopeful)))
            seen = {_setting_of(trial) for trial in result["trials"]}
            result["trials"] += [trial for trial in tried if _setting_of(trial) not in seen]
        if self.draws.aligned and len(self._methods) > 1:
            result["instruction"] = self._against_instruction(best)
        result["references"] = "corpus" if self.draws.aligned else "model"
        result["identifier"] = self.measurements.judge(code).identifier.name
        if not result["works"]:
            logger.warning(
                "No setting works for %s: at best %.0f%% of outputs were usable, with quality %.1f "
                "(chance %.1f). That setting is kept, marked as not working. Try another template, "
                "another k or a model that knows the language better.",
                language_name(code),
                *(result[key] for key in ("usable", "quality", "chance")),
            )
        return self._with_cost(best).having(tuning=result)

    def _against_instruction(self, best: Cell) -> Fields:
        """The figures of naming the language, on the same sentences, and the control's lead."""
        name = next(x for x in built_in_names() if get_method(x).names_language)
        told, figures = self._tune([Cell(name, None, best.lang, seed=best.seed)])
        own, other = (
            [x["quality"] for x in self.trials.rows((cell, VALIDATION))] for cell in (best, told)
        )
        leads = np.subtract(own, other)
        return {key: figures[key] for key in ("quality", "usable")} | {
            "lead": float(leads.mean()),
            "error": standard_error(leads),
        }

    def _with_cost(self, cell: Cell) -> LanguageControl:
        language, count = self.maker.spec(cell).language, self._cost_sentences
        if not count:
            return language
        (costs,) = self.costs([cell], lambda _: self.unseen_texts(cell.lang, count))
        return language.having(cost=costs[cell])

    def _tune(self, cells: Sequence[Cell]) -> tuple[Cell, Fields]:
        """The best cell, and its figures, with every cell's under "trials"."""
        (last,) = self.add_halving(bracket := Bracket(cells), [cells])
        self.play(bracket)
        best, seen = bracket.winner(last), bracket.seen()
        rows = {cell: list(self.trials.rows((cell, VALIDATION), seen[cell])) for cell in cells}
        figures = {
            x: {"method": x.method, "layer": x.layer, "alpha": x.alpha, "k": x.k} | verdict(rows[x])
            for x in cells
        }
        return best, figures[best] | against_chance(rows[best]) | {"trials": [*figures.values()]}


def _setting_of(trial: Fields) -> tuple:
    return tuple(trial[key] for key in ("method", "layer", "alpha", "k"))


def _possible(recipe: Recipe, corpus: Corpus, codes: Sequence[str]) -> list[str]:
    """Of the methods that compete, only self-taught ones can do without the targets."""
    if len(methods := recipe.methods) == 1:
        if recipe.method == AUTO:
            logger.info("The method is %s, the only default one with these choices.", methods[0])
        return methods
    if not (missing := [code for code in codes if not corpus.has(code)]):
        return methods
    names = ", ".join(map(language_name, missing))
    if not corpus.has(source := language_code(recipe.source_lang)):
        raise InputError(f"The corpus has no {names}, and no {language_name(source)} either.")
    logger.info("The corpus has no %s, so controls are distilled from the model alone.", names)
    return [name for name in methods if get_method(name).self_taught]


def _widest(methods: Sequence[str]) -> str:
    """The one that has the others' choices too."""
    return max(methods, key=lambda name: len(get_method(name).axes))


def _complete(
    recipe: Recipe,
    methods: Sequence[str],
    config: DecoderConfig,
    corpus: Corpus,
    codes: Sequence[str],
) -> Recipe:
    name = _widest(methods)
    method, source = get_method(name), language_code(recipe.source_lang)
    missing = [code for code in (source, *codes) if not corpus.has(code)]
    is_parallel = recipe.task != "chat" and not missing
    setting = recipe.setting or ("parallel" if is_parallel else "monolingual")
    if setting == "parallel" and missing:
        raise InputError(f"The parallel setting needs {language_name(missing[0])} in the corpus.")
    if setting == "parallel" and recipe.anchor is not None:
        raise InputError("An anchor belongs to the monolingual setting; ask for that setting.")
    filled: dict[str, Any] = {"setting": setting, "source_lang": source}
    filled["method"] = AUTO if methods[1:] else name
    if recipe.k is None and not method.on_neurons:
        filled["k"] = default_k(config)
    if recipe.anchor is None and setting == "monolingual":
        filled["anchor"] = default_anchor(config)
    if get_method(methods[0]).self_taught and setting == "monolingual" and corpus.has(source):
        count = len(set(corpus[source]))
        spare = max(count - recipe.sentences, count // 4, 1)
        filled["tuning_sentences"] = min(recipe.tuning_sentences, spare)
    for axis in {"layer", "alpha", "k", "anchor"}.difference(method.axes):
        if getattr(recipe, axis) is not None:
            logger.warning("The method %s has no %s; it is not used.", name, axis)
        filled[axis] = None
    return dataclasses.replace(recipe, **filled)


def _as_grid(recipe: Recipe, methods: Sequence[str]) -> Grid:
    method = get_method(_widest(methods))
    tuned = {"layer", "alpha"}.intersection(method.axes) or method.axes
    prefix = "neuron_" if method.on_neurons else ""
    axes = {f"{prefix}ks": "k", f"{prefix}alphas": "alpha", "layers": "layer", "anchors": "anchor"}
    return Grid(
        methods=methods,
        settings=[recipe.setting or ""],
        select=len(methods) > 1 or any(getattr(recipe, axis) is None for axis in tuned),
        budget=_CELLS_TRIED if recipe.layer is None else _ALPHAS_FOR_ONE_LAYER,
        **{axis: getattr(recipe, name) for axis, name in axes.items()},
    )


def find_control(
    model: LanguageModel,
    corpus: CorpusLike,
    langs: str | Sequence[str],
    recipe: Recipe | None = None,
    *,
    cost_sentences: int = COST_SENTENCES,
) -> Control:
    """Finds what steers the model into each of `langs`.

    Args:
        corpus: a folder, a table, "sample", "flores200", or a mapping from language to sentences.
            For the chat task it holds prompts, or is "questions".
        recipe: the method and its choices. By default the best method is chosen.
            Layer and alpha are tuned unless it gives them.
        cost_sentences: of each language, on which the cost of steering is measured. 0 is none.
    """
    with tempfile.TemporaryDirectory(prefix="langdims-") as folder:
        search = ControlSearch(model, corpus, langs, recipe or Recipe(), cost_sentences)
        *_, control = search.run(Path(folder))
    return control
