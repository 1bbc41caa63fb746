"""Checks a sweep's inputs and draws its sentences, before any weights load."""

import dataclasses
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from langdims_jax.data.corpus import Corpus
from langdims_jax.data.examples import Example, Wanted, read_examples
from langdims_jax.data.languages import language_code, language_name
from langdims_jax.data.rows import Row
from langdims_jax.errors import InputError, require_range
from langdims_jax.runtime.decoding import Decoding
from langdims_jax.runtime.model import LanguageModel
from langdims_jax.steering.candidates import Candidates
from langdims_jax.steering.evidence import Evidence
from langdims_jax.steering.grid import Cell, Grid
from langdims_jax.steering.recipe import METHODS, SETTINGS, Recipe
from langdims_jax.steering.sentences import CorpusLike, Sentences, language_codes, open_corpus
from langdims_jax.steering.sweeps.folder import MEASUREMENTS
from langdims_jax.steering.sweeps.task import Task
from langdims_jax.steering.templates import TEMPLATES
from langdims_jax.steering.trials import Runner
from langdims_jax.store.files import Fields
from langdims_jax.store.identity import digest, file_hash

_AXES = ("method", "setting", "layer", "alpha", "k", "anchor", "seed")
logger = logging.getLogger(__name__)


class Plan:
    def __init__(
        self,
        model: LanguageModel,
        corpus: CorpusLike,
        langs: str | Sequence[str],
        task: Task,
        grid: Grid,
        recipe: Recipe,
        decoding: Decoding,
        out: Path,
        batch_size: int | None,
    ) -> None:
        if recipe.method == "paper":  # as good as no method
            recipe = dataclasses.replace(recipe, method=Recipe.method)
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
        methods = grid.methods or list(METHODS)
        corpus = open_corpus(corpus, self.codes, recipe, methods)
        self.test, self._validation = self._read_examples()
        grid = dataclasses.replace(grid, select=grid.selects and bool(task.test))
        corpus = self._without_test_sentences(corpus, grid.selects)

        usual = SETTINGS if grid.methods is None or grid.anchors else SETTINGS[:1]
        settings = grid.settings or (usual if corpus.has(recipe.source_lang) else SETTINGS[1:])
        if grid.anchors and "monolingual" not in settings:
            raise InputError("Anchors belong to the monolingual setting; ask for that setting.")
        self.grid = dataclasses.replace(grid, methods=methods, settings=settings)
        self.candidates = Candidates(model.config, self.grid, recipe, self.codes)

        aligned = "parallel" in settings and corpus.has(recipe.source_lang)
        holds_out = grid.selects and not task.validation
        sentences = Sentences(model, corpus, recipe, aligned, holds_out)
        self.evidence = Evidence(
            model, sentences, recipe, self.codes, methods, out / MEASUREMENTS, task.lid_model
        )
        self.runner = Runner(self.evidence, decoding, batch_size)
        self.settings, self.former = self._check_and_describe()

    def validation(self, contest: Cell) -> list[Example]:
        """The same for every method."""
        if self.task.validation:
            return self._validation[contest.lang]
        return self.evidence.sentences.held_out(contest.lang, contest.seed or 0)

    def _read_examples(self) -> tuple[dict[str, list[Example]], dict[str, list[Example]]]:
        task, recipe = self.task, self.recipe
        if not task.test:
            return {}, {}
        fields = task.source_field, task.reference_field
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
            self.evidence.draw(contest)
            if self.grid.selects and contest.seed is not None:
                held[f"{contest.lang}, seed {contest.seed}"] = self.validation(contest)
        for code, examples in self.test.items():
            self.evidence.judge(code)
            others = [each for key in held if key.startswith(f"{code},") for each in held[key]]
            for method in {"named" if each.method == "named" else "none" for each in contests}:
                self.runner.encode(Cell(method, None, code), [*examples, *others])

        fixed = {k: v for k, v in dataclasses.asdict(recipe).items() if k not in _AXES}
        sets = {f"validation in {key}": examples for key, examples in held.items()}
        sets |= {f"test in {language_name(code)}": each for code, each in self.test.items()}
        lid_model = Path(task.lid_model) if task.lid_model else None
        settings = {
            **fixed,
            **dataclasses.asdict(self.runner.decoding),
            **({"select": self.grid.selects} if task.test else {}),
            "lid_model": lid_model and file_hash(lid_model),
            **{key: _digest(examples, lambda row: row.fields) for key, examples in sets.items()},
            **{
                f"corpus in {language_name(code)}": digest(lines)
                for code, lines in self.evidence.sentences.corpus.lines.items()
            },
        }
        former = {key: _digest(examples, _former_fields) for key, examples in sets.items()}
        return settings, former | {"lid_model": lid_model and lid_model.name}


def _all(examples: Mapping[str, Sequence[Example]]) -> Iterable[Example]:
    return (each for group in examples.values() for each in group)


def _digest(examples: Sequence[Example], fields: Callable[[Row], Fields]) -> str:
    return digest([(x.source, x.reference, x.row and fields(x.row)) for x in examples])


def _former_fields(row: Row) -> Fields:
    texts = {name: value for name, value in row.fields.items() if isinstance(value, str)}
    return {name.casefold(): value for name, value in texts.items()} | texts
