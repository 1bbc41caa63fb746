"""Runs a sweep: chooses settings on validation sentences if asked to, then tests."""

import dataclasses
import functools
import itertools
import os
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from langdims_jax.data.examples import Example
from langdims_jax.errors import InputError
from langdims_jax.metrics.scores import signatures
from langdims_jax.runtime.decoding import PAPER_DECODING, Decoding
from langdims_jax.runtime.model import LanguageModel
from langdims_jax.steering import tuning
from langdims_jax.steering.candidates import default_anchor, default_k
from langdims_jax.steering.grid import Cell, Grid
from langdims_jax.steering.lens import look_through
from langdims_jax.steering.recipe import METHODS, Recipe
from langdims_jax.steering.sentences import CorpusLike
from langdims_jax.steering.sweeps.folder import TEST, VALIDATION, SweepFolder, claim_sweep
from langdims_jax.steering.sweeps.plan import Plan
from langdims_jax.steering.sweeps.results import write_results
from langdims_jax.steering.sweeps.task import Task
from langdims_jax.store.files import Fields

Progress = Callable[[Iterable, str, int], Iterable]
"""Wraps the items of a stage, given its name and their number; tqdm is one."""

_LENS_POSITIONS = 12


def sweep(
    model: LanguageModel,
    corpus: CorpusLike,
    test: Task | str | os.PathLike[str] | Sequence[str],
    langs: str | Sequence[str],
    out: str | os.PathLike[str],
    grid: Grid | None = None,
    recipe: Recipe | None = None,
    decoding: Decoding = PAPER_DECODING,
    *,
    batch_size: int | None = None,
    progress: Progress = lambda items, name, total: items,
) -> SweepFolder:
    """Runs the cells of `grid` that `out` lacks, and writes its results.csv.

    Args:
        corpus: as in `find_control`.
        test: one or more test sets, or a `Task`.
        recipe: the choices that all cells share. The default has the paper's prompt.
    """
    task = test if isinstance(test, Task) else Task(test)  # type: ignore[arg-type]
    out = Path(out).expanduser()
    if out.exists() and not out.is_dir():
        raise InputError(f"The output {out} must be a folder.")
    grid, recipe = grid or Grid(), recipe or Recipe(template="paper")
    plan = Plan(model, corpus, langs, task, grid, recipe, decoding, out, batch_size)
    about = {
        "langs": plan.codes,
        "grid": dataclasses.asdict(plan.grid),
        "task": dataclasses.asdict(task),
        "files": plan.evidence.sentences.corpus.origins,
        "signatures": signatures(map(plan.evidence.judge, plan.test)),
        "measures_on_test": plan.measures_on_test,
    }
    with claim_sweep(out, model.identify(plan.settings, about, plan.former)) as folder:
        _Sweep(plan, folder, progress).run()
        write_results(folder)
    return folder


class _Sweep:
    def __init__(self, plan: Plan, folder: SweepFolder, progress: Progress) -> None:
        self._plan, self._folder, self._progress = plan, folder, progress
        self._references = functools.cache(self._with_references)

    def run(self) -> None:
        plan, folder = self._plan, self._folder
        self._measure_differences()
        if not plan.test:
            return
        sizes = {code: len(examples) for code, examples in plan.test.items()}
        folder.update(test_sizes=folder.record["test_sizes"] | sizes)
        self._note_identifiers()
        contests = [plan.candidates.cells(each, plan.evidence) for each in plan.candidates.contests]
        cells = self._choose(contests) if plan.grid.selects else list(itertools.chain(*contests))
        self._generate(TEST, [(cell, plan.test[cell.lang]) for cell in cells])
        self._look_through_lens(cells)

    def _choose(self, contests: Sequence[Sequence[Cell]]) -> list[Cell]:
        winners = [cells[0] for cells in contests if len(cells) == 1]
        if contested := [cells for cells in contests if len(cells) > 1]:
            sized = [(cells, len(self._validation(cells[0]))) for cells in contested]
            winners += tuning.race(sized, self._quality, self._plan.grid.adaptive)
        chosen = {cell.contest: cell._asdict() for cell in (*self._folder.chosen, *winners)}
        self._folder.update(chosen=list(chosen.values()))
        return winners

    def _validation(self, cell: Cell) -> list[Example]:
        return self._references(Cell("none", None, cell.lang, seed=cell.seed))

    def _with_references(self, cell: Cell) -> list[Example]:
        return tuning.with_references(self._plan.runner, cell.lang, self._plan.validation(cell))

    def _quality(self, wanted: Mapping[Cell, int]) -> dict[Cell, float]:
        work = [(cell, self._validation(cell)[:count]) for cell, count in wanted.items()]
        self._generate(VALIDATION, work)
        return {
            cell: statistics.fmean(
                row["quality"] for row in self._folder.rows(cell, VALIDATION, count)
            )
            for cell, count in wanted.items()
        }

    def _generate(self, split: str, work: Sequence[tuple[Cell, Sequence[Example]]]) -> None:
        plan, folder = self._plan, self._folder

        def missing(cell: Cell, examples: Sequence[Example]) -> dict[int, Example]:
            done = set(folder.numbers(cell, split))
            return {number: each for number, each in enumerate(examples) if number not in done}

        if not (total := sum(len(missing(*each)) for each in work)):
            return
        # Like cells go together: they share tables, compiled programs and, by language, prompts.
        work = sorted(work, key=lambda each: METHODS[each[0].method].on_neurons)
        left = ((cell, missing(cell, examples)) for cell, examples in work)
        for trial in self._progress(plan.runner.run(left, split == VALIDATION), split, total):
            cell, number, (source, reference, dataset, _), output, rambles = trial
            row: Fields = {**cell._asdict(), "split": split, "dataset": dataset, "example": number}
            row |= {"source": source, "reference": reference, "output": output}
            folder.journal.add(self._judged(row | {"finish_reason": output.finish_reason}, rambles))

    def _judged(self, row: Fields, rambles: bool) -> Fields:
        judge = self._plan.evidence.judge(row["lang"])
        found = judge(row["output"], row["reference"], row["source"])
        row = row | {"success": found.success, "failures": found.failures}
        return row | {"quality": tuning.quality_of(found, rambles) or 0, "counts": found.counts}

    def _note_identifiers(self) -> None:
        """Rows from before release 0.5, which noted none, are judged again by today's rules."""
        plan, journal = self._plan, self._folder.journal
        noted = self._folder.record["identifiers"]
        new = [code for code in plan.test if code not in noted]

        def current(row: Fields) -> Fields:
            rambled = row["success"] and not row["failures"] and not row["quality"]
            return self._judged(row, rambled) if row["lang"] in new else row

        if any(cell.lang in new for cell, _ in journal.groups):
            journal.replace(current(row) for group in journal.groups for row in journal.rows(group))
        for code in new:
            identifier = plan.evidence.judge(code).identifier
            known = statistics.fmean(identifier(each.reference or "") for each in plan.test[code])
            noted[code] = {"identifier": identifier.name, "reference_acc": 100 * known}
        self._folder.update(identifiers=noted)

    def _measure_differences(self) -> None:
        """For the analyses of dimensions, at the first seed and number of sentences."""
        plan, config = self._plan, self._plan.evidence.model.config
        arrays: dict[str, np.ndarray] = {}
        anchors, ks = plan.grid.anchors or (), plan.grid.ks or ()
        anchor = anchors[0] if len(anchors) == 1 else default_anchor(config)
        firsts = {c.lang: c for c in reversed(plan.candidates.contests) if c.method == "paper"}
        for code, contest in firsts.items():
            for setting in ("monolingual", *["parallel"] * plan.evidence.sentences.aligned):
                if setting == "parallel" and code == plan.evidence.sentences.source:
                    continue
                means = plan.evidence.means(contest._replace(setting=setting))
                difference = means.difference(anchor if setting == "monolingual" else None)
                arrays |= {f"{code}.{setting}": difference, f"{code}.barred": means.barred}
        if arrays:
            self._folder.add_differences(arrays)
            self._folder.update(
                analysis={"k": ks[0] if len(ks) == 1 else default_k(config), "anchor": anchor}
            )

    def _look_through_lens(self, cells: Sequence[Cell]) -> None:
        """The first test prompt, unsteered and under a cell of the paper's method."""
        plan, runner = self._plan, self._plan.runner
        if not (papers := [c for c in cells if c.method == "paper" and c.lang == plan.codes[0]]):
            return
        cell = papers[0] if plan.grid.selects else papers[len(papers) // 2]
        if [view["cell"] for view in self._folder.record["lens"]] == [None, cell._asdict()]:
            return
        (tokens,) = runner.encode(cell, plan.test[cell.lang][:1])
        views = [
            {
                "cell": shown and shown._asdict(),
                **look_through(
                    plan.evidence.model, tokens, shown and runner.setting(shown), _LENS_POSITIONS
                )._asdict(),
            }
            for shown in (None, cell)
        ]
        self._folder.update(lens=views)
