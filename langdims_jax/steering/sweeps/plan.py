"""Checks a sweep's inputs and draws its sentences, before any weights load."""

import dataclasses
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from langdims_jax.data.corpus import Corpus, read_corpus
from langdims_jax.data.downloads import QUESTIONS
from langdims_jax.data.examples import Example, Wanted, read_examples
from langdims_jax.data.languages import ENGLISH, language_code, language_name
from langdims_jax.data.rows import Row
from langdims_jax.errors import InputError, require_range
from langdims_jax.hardware.shared_output import pooled
from langdims_jax.models.sites import has_neurons
from langdims_jax.runtime.decoding import Decoding
from langdims_jax.runtime.model import LanguageModel
from langdims_jax.steering.methods import get_method, ranked_methods, versions_of
from langdims_jax.steering.recipe import SETTINGS, Recipe
from langdims_jax.steering.search.corpora import CorpusLike, language_codes, open_corpus
from langdims_jax.steering.search.grid import Grid
from langdims_jax.steering.search.search import Search
from langdims_jax.steering.sweeps.task import GOLD, OPEN, TRANSLATIONS, Task
from langdims_jax.steering.templates import TEMPLATES
from langdims_jax.store.files import Fields
from langdims_jax.store.identity import digest, file_hash

_AXES = ("method", "setting", "layer", "alpha", "k", "anchor", "seed")
logger = logging.getLogger(__name__)


class SweepPlan(Search):
    def __init__(
        self,
        model: LanguageModel,
        corpus: CorpusLike,
        langs: str | Sequence[str],
        task: Task,
        grid: Grid,
        recipe: Recipe,
        decoding: Decoding,
        batch_size: int | None,
    ) -> None:
        if given := [axis for axis in _AXES if getattr(recipe, axis) != getattr(Recipe, axis)]:
            raise InputError(f"In a sweep, {given[0]} is an axis; list its values in the grid.")
        if decoding.temperature:
            raise InputError("A sweep decodes greedily; leave the temperature at 0.")
        if batch_size is not None:
            require_range("batch_size", batch_size, 1)
        self.codes, self.task, self.measures_on_test = language_codes(langs), task, False
        self.recipe = recipe = dataclasses.replace(
            recipe, source_lang=language_code(recipe.source_lang)
        )
        methods = grid.methods or [
            x for x in ranked_methods() if has_neurons(model.config) or not get_method(x).on_neurons
        ]
        corpus = open_corpus(corpus, self.codes, recipe, methods)
        self.test, self._validation = self._read_examples()
        self.kind = _kind_of([*_all(self.test), *_all(self._validation)])
        if self.kind != TRANSLATIONS:
            if recipe.template.casefold() in TEMPLATES:  # which all ask for a translation
                recipe = dataclasses.replace(recipe, template=Recipe.template, task="chat")
            # A control is judged beside no steering and the instruction.
            yardsticks = [x for x in ranked_methods() if not get_method(x).axes]
            methods = list(dict.fromkeys([*yardsticks, *methods]))
        grid = dataclasses.replace(grid, select=grid.selects and bool(task.test))
        corpus = self._without_test_sentences(corpus, grid.selects)

        usual = SETTINGS if grid.methods is None or grid.anchors else SETTINGS[:1]
        settings = grid.settings or (usual if corpus.has(recipe.source_lang) else SETTINGS[1:])
        if grid.anchors and "monolingual" not in settings:
            raise InputError("Anchors belong to the monolingual setting; ask for that setting.")
        grid = dataclasses.replace(grid, methods=methods, settings=settings)
        aligned = "parallel" in settings and corpus.has(recipe.source_lang)
        rest = aligned, grid.selects and not task.validation, task.lid_model, batch_size
        super().__init__(model, corpus, self.codes, grid, recipe, decoding, *rest)
        if self.kind != TRANSLATIONS and recipe.task == "chat":
            self.draws.teach_on(read_corpus(QUESTIONS, [ENGLISH])[ENGLISH])
        self.settings, self.former = self._check_and_describe()

    def held_out(self, code: str, seed: int) -> list[Example]:
        return self._validation[code] if self.task.validation else super().held_out(code, seed)

    def test_examples(self, code: str) -> list[Example]:
        return self.test[code]

    def _keep(self, rows: Iterable[Fields]) -> None:
        with pooled(self.trials.path, self.trials) as add:
            for row in rows:
                add(row)

    def _read_examples(self) -> tuple[dict[str, list[Example]], dict[str, list[Example]]]:
        task, recipe = self.task, self.recipe
        if not task.test:
            return {}, {}
        fields = task.source_field, task.reference_field, task.ask_in_source
        wanted = Wanted(
            self.codes, recipe.source_lang, ("devtest", "test"), task.test_sentences, *fields
        )
        test = read_examples(task.test, wanted)
        if not task.validation:
            return test, {}
        wanted = wanted._replace(
            splits=("dev", "valid", "validation"),
            size=recipe.tuning_sentences,
            excluded={each.source for each in _all(test)},
        )
        return test, read_examples(task.validation, wanted)

    def _without_test_sentences(self, corpus: Corpus, selects: bool) -> Corpus:
        """Blanks the corpus's lines that are test or validation sentences, in every language."""
        examples = [*_all(self.test), *_all(self._validation)]
        used = {text for each in examples for text in (each.source, each.reference)}
        shared: dict[int, set[int]] = {}  # by the length of a file, since only equal ones align
        for lines in corpus.lines.values():
            numbers = (n for n, line in enumerate(lines) if line.strip() in used)
            shared.setdefault(len(lines), set()).update(numbers)
        kept = {
            code: ["" if n in shared[len(lines)] else line for n, line in enumerate(lines)]
            for code, lines in corpus.lines.items()
        }
        rest = dataclasses.replace(corpus, lines=kept)
        if all(rest.has(code) for code in self.codes):
            if count := sum(map(len, shared.values())):
                logger.warning("%d corpus lines are also tested on, and are left out.", count)
            return rest
        if selects:
            raise InputError(
                "Every corpus sentence is a test sentence too, so none is left to choose settings "
                "on. Give another test set, or fewer test_sentences."
            )
        logger.warning("The corpus is the test set: means are taken over test sentences.")
        self.measures_on_test = True
        return corpus

    def _check_and_describe(self) -> tuple[Fields, Fields]:
        """What every run in one folder must agree on, and how release 0.4 put some of that."""
        recipe, task = self.recipe, self.task
        contests, held = self.candidates.contests, {}
        is_other_task = recipe.template.casefold() not in TEMPLATES and any(
            each.row for each in _all(self.test)
        )
        if self.grid.selects and is_other_task and not task.validation:
            raise InputError(
                "The corpus holds translations, which say nothing of this task's best setting. "
                "Give validation examples of the same kind as the test's."
            )
        for contest in contests:
            self.measurements.draw(contest)
            if self.grid.selects and contest.seed is not None:
                held[f"{contest.lang}, seed {contest.seed}"] = self.held_out(
                    contest.lang, contest.seed
                )
        for code, examples in self.test.items():
            self.measurements.judge(code)
            others = [each for key in held if key.startswith(f"{code},") for each in held[key]]
            for named in {each.kind.names_language for each in contests}:
                self.measurements.prompts(code, [*examples, *others], named)

        fixed = {k: v for k, v in dataclasses.asdict(recipe).items() if k not in _AXES}
        sets = {f"validation in {key}": examples for key, examples in held.items()}
        sets |= {f"test in {language_name(code)}": each for code, each in self.test.items()}
        lid_model = Path(task.lid_model) if task.lid_model else None
        settings = {
            **fixed,
            **versions_of(self.grid.methods or ()),
            **dataclasses.asdict(self.maker.decoding),
            **({"select": self.grid.selects} if task.test else {}),
            **({"judge": task.judge} if self.kind == OPEN else {}),
            "lid_model": lid_model and file_hash(lid_model),
            **{key: _digest(examples, lambda row: row.fields) for key, examples in sets.items()},
            **{
                f"corpus in {language_name(code)}": digest(lines)
                for code, lines in self.draws.corpus.lines.items()
            },
        }
        former = {key: _digest(examples, _former_fields) for key, examples in sets.items()}
        return settings, former | {"lid_model": lid_model and lid_model.name}


def _kind_of(examples: Sequence[Example]) -> str:
    kinds = {(GOLD if x.answers else OPEN) if x.is_request else TRANSLATIONS for x in examples}
    if len(kinds) > 1:
        raise InputError(f"The test and validation sets mix {' and '.join(sorted(kinds))}.")
    return kinds.pop() if kinds else TRANSLATIONS


def _all(examples: Mapping[str, Sequence[Example]]) -> Iterable[Example]:
    return (each for group in examples.values() for each in group)


def _digest(examples: Sequence[Example], fields: Callable[[Row], Fields]) -> str:
    return digest([(x.source, x.reference, x.row and fields(x.row)) for x in examples])


def _former_fields(row: Row) -> Fields:
    texts = {name: value for name, value in row.fields.items() if isinstance(value, str)}
    return {name.casefold(): value for name, value in texts.items()} | texts
