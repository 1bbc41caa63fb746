"""What `find` and a sweep share: the plan of cells, their trials, and the choice among them."""

import functools
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import jax

from langdims_jax.data.corpus import Corpus
from langdims_jax.data.examples import Example
from langdims_jax.errors import InputError
from langdims_jax.metrics.questions import is_correct
from langdims_jax.models.sites import has_neurons
from langdims_jax.runtime.decoding import Decoding
from langdims_jax.runtime.generate.completing import complete
from langdims_jax.runtime.model import LanguageModel
from langdims_jax.runtime.replicas import everywhere
from langdims_jax.steering.measure.cost import measure_costs
from langdims_jax.steering.measure.draws import SentenceDraws
from langdims_jax.steering.measure.measurements import Measurements, MeasureOptions
from langdims_jax.steering.methods import get_method
from langdims_jax.steering.recipe import Recipe
from langdims_jax.steering.requests import steered_requests
from langdims_jax.steering.search.candidates import Candidates, Unlisted
from langdims_jax.steering.search.choosing import VALIDATION, Bracket
from langdims_jax.steering.search.grid import Cell, Grid
from langdims_jax.steering.search.tournament import Tournament
from langdims_jax.steering.search.trials import Placement, Prompt, Trial, TrialMaker, Trials
from langdims_jax.steering.templates import Prompter
from langdims_jax.store.files import Fields
from langdims_jax.store.journal import Journal

GENERATIONS, MEASUREMENTS = "generations.jsonl", "measurements"
Progress = Callable[[Iterable, str, int], Iterable]
"""Wraps the items of a stage, given its name and their number; tqdm is one."""
logger = logging.getLogger(__name__)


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
        if not has_neurons(model.config) and any(
            get_method(x).on_neurons for x in grid.methods or ()
        ):
            raise InputError(
                "The neuron methods need blocks that are all alike and have no experts."
            )
        self.model, self.codes, self.grid, self.recipe = model, codes, grid, recipe
        self.candidates = Candidates(model.config, grid, recipe.part(Unlisted), codes)
        counts = recipe.sentences, recipe.tuning_sentences * holds_out
        self.draws = SentenceDraws(model, corpus, recipe.source_lang, aligned, *counts)
        parts = recipe.part(Prompter), recipe.part(MeasureOptions), self.candidates.contests
        self.measurements = measured = Measurements(model, self.draws, *parts, lid_model)
        self.maker = TrialMaker(measured, recipe.part(Placement), decoding, batch_size)
        self._references_decoding, self._prompts = decoding, functools.cache(self._make_prompts)
        self.unseen_texts = functools.cache(self._unseen_texts)
        self._examples = functools.cache(self._with_references)

    def keep_in(self, trials: Trials, progress: Progress = lambda items, *_: items) -> None:
        """Work goes into the journal and beside it. What is there already is not done again."""
        self.trials, self._progress = trials, progress
        self.measurements.folder = trials.path.with_name(MEASUREMENTS)

    def held_out(self, code: str, seed: int) -> list[Example]:
        """The same for every method."""
        return self.draws.held_out(code, seed)

    def measure(self, contests: Iterable[Cell]) -> None:
        """What these contests need is measured now, side by side, if there are several copies."""
        if self.model.shape.data > 1:
            cells = [cell for each in contests for cell in self.candidates.measured_for(each)]
            self.measurements.make_all(cells)

    def add_halving(self, bracket: Bracket, contests: Sequence[Sequence[Cell]]) -> list[int]:
        """Returns the heats that name their winners."""
        sized = [
            (cells, len(self._examples(cells[0].lang, cells[0].seed or 0))) for cells in contests
        ]
        if sized:
            tried, most = sum(map(len, contests)), max(size for _, size in sized)
            logger.info("Trying %d settings on up to %d sentences", tried, most)
        return bracket.add_halving(sized, self.grid.adaptive)

    def play(self, bracket: Bracket) -> None:
        """Makes the trials that the journal lacks, and decides every heat."""

        def prompts(cell: Cell, split: str) -> list[Prompt]:
            seed = (cell.seed or 0) if split == VALIDATION else None
            return self._prompts(cell.lang, cell.kind.names_language, seed)

        tournament = Tournament(self.maker, bracket, prompts, self.trials)
        if tournament.open:
            name = " and ".join(dict.fromkeys(bracket.heats[n].split for n in tournament.open))
            share = tournament.missing // jax.process_count()
            self._keep(self._progress(tournament.rows(self._row), name, share))

    def _unseen_texts(self, code: str, count: int) -> tuple[list[str], list[str]]:
        """Sentences of the target and of the source language, which no contest was made from."""
        contests = [each for each in self.candidates.contests if each.lang == code]
        draws = (drawn for each in contests for drawn in self.measurements.draw(each).values())
        seen = set(itertools.chain(*draws))
        taught = {
            text
            for each in contests
            if each.kind.self_taught and each.sentences
            for example in self.draws.for_teacher(each.lang, each.seed or 0, each.sentences)
            for text in example[:2]
        }
        target, source = (
            self.draws.unseen(x, seen, taught, count) for x in (code, self.draws.source)
        )
        return target, source

    def costs(
        self, cells: Iterable[Cell], texts: Callable[[Cell], tuple[Sequence[str], Sequence[str]]]
    ) -> Iterator[dict[Cell, Fields]]:
        """The cost of some cells at a time, on their `texts` in the target and source language."""
        for chunk in self.maker.chunks(cells):
            specs, found = (
                self.maker.specs(chunk),
                {cell: dict[str, float | None]() for cell in chunk},
            )
            for index, side in enumerate(("target", "source")):
                sharing: dict[tuple[str, ...], list[Cell]] = {}
                for cell in chunk:
                    sharing.setdefault(tuple(texts(cell)[index]), []).append(cell)
                for own, group in sharing.items():
                    costs = measure_costs(self.model, [specs[cell] for cell in group], own)
                    for cell, cost in zip(group, costs, strict=True):
                        found[cell] |= {f"{side}_{name}": value for name, value in cost.items()}
            yield found

    def test_examples(self, code: str) -> list[Example]:
        return []

    def _keep(self, rows: Iterable[Fields]) -> None:
        for row in everywhere(rows):
            self.trials.add(row)

    def _make_prompts(self, code: str, named: bool, seed: int | None) -> list[Prompt]:
        """Of the validation examples of a seed, or without one, of the test's."""
        examples = self.test_examples(code) if seed is None else self._examples(code, seed)
        is_answer = self.recipe.task == "chat" or any(each.is_request for each in examples)
        impatient = seed is not None and not is_answer
        return self.maker.prompts(code, named, examples, impatient)

    def _row(self, split: str, trial: Trial) -> Fields:
        cell, number, (source, reference, dataset, _, answers, _), output, rambles = trial
        row: Fields = {**cell._asdict(), "split": split, "dataset": dataset, "example": number}
        row |= {"source": source, "reference": reference, "output": str(output)}
        row |= {"answers": list(answers)} if answers else {}
        return self.judged(row | {"finish_reason": output.finish_reason}, rambles)

    def judged(self, row: Fields, rambles: bool) -> Fields:
        found = self.measurements.judge(row["lang"])(row["output"], row["reference"], row["source"])
        usable = found.usable and not rambles
        row = row | {"success": found.success, "failures": found.failures, "usable": usable}
        row |= {"quality": usable and found.chrf or 0, "counts": found.counts}
        if "answers" in row:
            row["correct"] = is_correct(row["output"], row["answers"])
            row["quality"] = 100 * (found.success and row["correct"])
        return row

    def _with_references(self, code: str, seed: int) -> list[Example]:
        """Examples without a reference get the model's answer when the language is named.

        Where that fails the source stands in, since at least its names and numbers carry over.
        """
        filled, judge = list(self.held_out(code, seed)), self.measurements.judge(code)
        missing = [number for number, each in enumerate(filled) if each.reference is None]
        prompts = self.measurements.prompts(code, [filled[n] for n in missing], named=True)
        decoding = self._references_decoding
        limits, unsteered = [decoding.max_new_tokens] * len(prompts), [None] * len(prompts)
        edit, requests = steered_requests(self.model.config, prompts, unsteered, limits)
        for done in complete(self.model, requests, decoding, edit, self.maker.batch_size):
            each = filled[number := missing[done.request]]
            usable = judge(done.text, None, each.source).usable
            filled[number] = each._replace(reference=done.text.strip() if usable else each.source)
        return filled
