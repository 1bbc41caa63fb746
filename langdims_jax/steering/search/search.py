"""What `find` and a sweep share: the plan of cells, their trials, and the choice among them."""

import functools
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from langdims_jax.data.corpus import Corpus
from langdims_jax.data.examples import Example
from langdims_jax.errors import InputError
from langdims_jax.runtime.decoding import Decoding
from langdims_jax.runtime.model import LanguageModel
from langdims_jax.steering.measure.draws import SentenceDraws
from langdims_jax.steering.measure.measurements import Measurements, MeasureOptions
from langdims_jax.steering.recipe import Recipe
from langdims_jax.steering.search.candidates import Candidates, Unlisted
from langdims_jax.steering.search.choosing import successive_halving
from langdims_jax.steering.search.grid import Cell, Grid
from langdims_jax.steering.search.trials import Placement, TrialRunner
from langdims_jax.steering.templates import Prompter
from langdims_jax.store.files import Fields
from langdims_jax.store.journal import Journal

TEST, VALIDATION = "test", "validation"
GENERATIONS, MEASUREMENTS = "generations.jsonl", "measurements"
type Trials = Journal[tuple[Cell, str]]
Progress = Callable[[Iterable, str, int], Iterable]
"""Wraps the items of a stage, given its name and their number; tqdm is one."""


def open_trials(folder: Path) -> Trials:
    def key(row: Fields) -> tuple[tuple[Cell, str], int]:
        return (Cell(*(row[name] for name in Cell._fields)), row["split"]), row["example"]

    return Journal(folder / GENERATIONS, key)


class Search:
    """Making one loads no weights. Each stage gets its part of the recipe here.

    Args:
        aligned: whether the corpus's lines are used as translations of each other.
        holds_out: whether some of them are kept for validation.
    """

    def __init__(
        self,
        model: LanguageModel,
        corpus: Corpus,
        codes: Sequence[str],
        grid: Grid,
        recipe: Recipe,
        decoding: Decoding,
        aligned: bool,
        holds_out: bool,
        lid_model: str | None = None,
        batch_size: int | None = None,
    ) -> None:
        if model.config.parallel_block and "pre_mlp" in (recipe.site, recipe.final_site):
            raise InputError("This model runs attention and MLP side by side, so has no pre_mlp.")
        self.model, self.codes, self.grid, self.recipe = model, codes, grid, recipe
        self.candidates = Candidates(model.config, grid, recipe.part(Unlisted), codes)
        counts = recipe.sentences, recipe.tuning_sentences * holds_out
        self.draws = SentenceDraws(model, corpus, recipe.source_lang, aligned, *counts)
        parts = recipe.part(Prompter), recipe.part(MeasureOptions), self.candidates.contests
        self.measurements = measured = Measurements(model, self.draws, *parts, lid_model)
        self.runner = TrialRunner(measured, recipe.part(Placement), decoding, batch_size)
        self._validator, self._examples = self.runner, functools.cache(self._with_references)

    def keep_in(self, trials: Trials, progress: Progress = lambda items, *_: items) -> None:
        """Work goes into the journal and beside it. What is there already is not done again."""
        self.trials, self._progress = trials, progress
        self.measurements.folder = trials.path.with_name(MEASUREMENTS)

    def held_out(self, code: str, seed: int) -> list[Example]:
        """The same for every method."""
        return self.draws.held_out(code, seed)

    def choose(self, contests: Sequence[Sequence[Cell]]) -> tuple[list[Cell], dict[Cell, int]]:
        """Each contest's winner, and how many validation examples each cell saw."""

        def examples(cell: Cell) -> list[Example]:
            return self._examples(cell.lang, cell.seed or 0)

        def quality(wanted: Mapping[Cell, int]) -> dict[Cell, float]:
            self.generate(VALIDATION, [(cell, examples(cell)[:n]) for cell, n in wanted.items()])
            rows = {cell: self.trials.rows((cell, VALIDATION), n) for cell, n in wanted.items()}
            return {cell: statistics.fmean(x["quality"] for x in rows[cell]) for cell in wanted}

        sized = [(cells, len(examples(cells[0]))) for cells in contests]
        return successive_halving(sized, quality, self.grid.adaptive)

    def generate(self, split: str, work: Sequence[tuple[Cell, Sequence[Example]]]) -> None:
        def missing(cell: Cell, examples: Sequence[Example]) -> dict[int, Example]:
            done = set(self.trials.numbers((cell, split)))
            return {number: each for number, each in enumerate(examples) if number not in done}

        if not (total := sum(len(missing(*each)) for each in work)):
            return
        # Like cells go together: they share tables, compiled programs and, by language, prompts.
        work = sorted(work, key=lambda each: each[0].kind.on_neurons)
        left = ((cell, missing(cell, examples)) for cell, examples in work)
        runner = self._validator if split == VALIDATION else self.runner
        trials = runner.run(left, impatient=split == VALIDATION and self.recipe.task != "chat")
        for trial in self._progress(trials, split, total):
            cell, number, (source, reference, dataset, _), output, rambles = trial
            row: Fields = {**cell._asdict(), "split": split, "dataset": dataset, "example": number}
            row |= {"source": source, "reference": reference, "output": output}
            self.trials.add(self.judged(row | {"finish_reason": output.finish_reason}, rambles))

    def judged(self, row: Fields, rambles: bool) -> Fields:
        found = self.measurements.judge(row["lang"])(row["output"], row["reference"], row["source"])
        usable = found.usable and not rambles
        row = row | {"success": found.success, "failures": found.failures, "usable": usable}
        return row | {"quality": usable and found.chrf or 0, "counts": found.counts}

    def _with_references(self, code: str, seed: int) -> list[Example]:
        """Examples without a reference get the model's answer when the language is named.

        Where that fails the source stands in, since at least its names and numbers carry over.
        """
        filled, judge = dict(enumerate(self.held_out(code, seed))), self.measurements.judge(code)
        missing = {number: each for number, each in filled.items() if each.reference is None}
        for _, number, each, output, _ in self.runner.run([(Cell("named", None, code), missing)]):
            usable = judge(output, None, each.source).usable
            filled[number] = each._replace(reference=output.strip() if usable else each.source)
        return list(filled.values())
