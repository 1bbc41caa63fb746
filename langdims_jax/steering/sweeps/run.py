"""Runs a sweep: chooses settings on validation sentences if asked to, then tests."""

import dataclasses
import itertools
import os
import statistics
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from langdims_jax.errors import InputError
from langdims_jax.hardware import hosts
from langdims_jax.metrics.scores import signatures
from langdims_jax.runtime.decoding import PAPER_DECODING, Decoding
from langdims_jax.runtime.model import LanguageModel
from langdims_jax.steering.lens import look_through
from langdims_jax.steering.measure.relevance import relevance, with_language_success
from langdims_jax.steering.recipe import Recipe
from langdims_jax.steering.search.candidates import default_anchor, default_k
from langdims_jax.steering.search.choosing import TEST, Bracket
from langdims_jax.steering.search.corpora import CorpusLike
from langdims_jax.steering.search.grid import Cell, Grid
from langdims_jax.steering.search.search import Progress
from langdims_jax.steering.sweeps.folder import SweepFolder, claim_sweep
from langdims_jax.steering.sweeps.plan import SweepPlan
from langdims_jax.steering.sweeps.results import write_results
from langdims_jax.steering.sweeps.task import OPEN, TRANSLATIONS, Task
from langdims_jax.store.files import Fields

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
    plan = SweepPlan(model, corpus, langs, task, grid, recipe, decoding, batch_size)
    about = {
        "langs": plan.codes,
        "grid": dataclasses.asdict(plan.grid),
        "task": dataclasses.asdict(task),
        "files": plan.draws.corpus.origins,
        "signatures": signatures(map(plan.measurements.judge, plan.test)),
        "measures_on_test": plan.measures_on_test,
    }
    identity = model.identify(plan.settings, about, plan.former)
    hosts.require_same("their settings", lambda: identity.settings)
    with claim_sweep(out, identity) as folder:
        plan.keep_in(folder.journal, progress)
        _Sweep(plan, folder).run()
        if hosts.is_leader():
            write_results(folder)
    return folder if hosts.is_leader() else SweepFolder(out)  # which fetches rows if they are read


class _Sweep:
    def __init__(self, plan: SweepPlan, folder: SweepFolder) -> None:
        self._plan, self._folder = plan, folder

    def run(self) -> None:
        plan, folder = self._plan, self._folder
        plan.measure(x for x in plan.candidates.contests if plan.test or x.setting)
        self._measure_differences()
        if not plan.test:
            return
        sizes = {code: len(examples) for code, examples in plan.test.items()}
        folder.update(kind=plan.kind, test_sizes=folder.record["test_sizes"] | sizes)
        self._note_identifiers()
        contests = [
            plan.candidates.cells(each, plan.measurements) for each in plan.candidates.contests
        ]
        tested = self._play(contests)
        self._measure_costs(tested)
        if plan.kind == OPEN:
            self._judge_relevance(tested)
        self._look_through_lens(tested)

    def _play(self, contests: Sequence[Sequence[Cell]]) -> list[Cell]:
        """Chooses where that is asked for, and tests. Returns the cells that are tested."""
        plan, bracket = self._plan, Bracket(itertools.chain(*contests))
        is_contested = [plan.grid.selects and len(cells) > 1 for cells in contests]
        contested = list(itertools.compress(contests, is_contested))
        lasts = dict(
            zip((x[0] for x in contested), plan.add_halving(bracket, contested), strict=True)
        )
        settled = [
            x
            for cells, is_open in zip(contests, is_contested, strict=True)
            if not is_open
            for x in cells
        ]

        def most_examples(cells: Sequence[Cell]) -> int:
            return max(len(plan.test[cell.lang]) for cell in cells)

        for cells in plan.maker.chunks(settled):
            bracket.add_test(cells, most_examples(cells))
        # Languages may share prompts, but on several copies it matters more that none waits.
        by_language = [[x for x in lasts if x.lang == code] for code in plan.codes]
        for group in by_language if plan.model.shape.data > 1 else [list(lasts)]:
            for cells in plan.maker.chunks(group):
                bracket.add_winners_test([lasts[cell] for cell in cells], most_examples(cells))
        plan.play(bracket)
        tested = settled + list(map(bracket.winner, lasts.values()))
        if plan.grid.selects:
            chosen = {cell.contest: cell._asdict() for cell in (*self._folder.chosen, *tested)}
            self._folder.update(chosen=list(chosen.values()))
        return tested

    def _measure_costs(self, cells: Sequence[Cell]) -> None:
        plan, count, known = self._plan, self._plan.task.cost_sentences, self._folder.costs
        lacking = [x for x in cells if count and known.get(x, {}).get("cost_sentences") != count]

        def texts(cell: Cell) -> tuple[list[str], list[str]]:
            if plan.kind != TRANSLATIONS:  # such a test has no sentences in the target language
                return plan.unseen_texts(cell.lang, count)
            examples = plan.test[cell.lang]
            spread = examples[:: len(examples) // count or 1][:count]  # over several sets
            return [each.reference or "" for each in spread], [each.source for each in spread]

        for found in plan.costs(lacking, texts):
            known |= {cell: cost | {"cost_sentences": count} for cell, cost in found.items()}
            self._folder.update(costs=[[cell._asdict(), cost] for cell, cost in known.items()])

    def _judge_relevance(self, cells: Sequence[Cell]) -> None:
        known = self._folder.relevance
        if not (lacking := [cell for cell in cells if cell not in known]):
            return
        # Only the first host has every row.
        rows = hosts.leaders(
            [
                [
                    [row["output"], row["source"], row["success"]]
                    for row in self._folder.rows(cell, TEST)
                ]
                for cell in lacking
            ]
        )
        outputs, prompts, _ = zip(*itertools.chain(*rows), strict=True)
        found = iter(relevance(outputs, prompts, self._plan.task.judge).tolist())
        for cell, own in zip(lacking, rows, strict=True):
            success = 100 * statistics.fmean(row[2] for row in own)
            known[cell] = with_language_success(success, [*itertools.islice(found, len(own))])
        self._folder.update(relevance=[[cell._asdict(), each] for cell, each in known.items()])

    def _note_identifiers(self) -> None:
        """Rows from before release 0.5, which noted none, are judged again by today's rules."""
        plan, journal = self._plan, self._folder.journal
        noted = self._folder.record["identifiers"]
        new = [code for code in plan.test if code not in noted]

        def current(row: Fields) -> Fields:
            rambled = row["success"] and not row["failures"] and not row["quality"]
            return plan.judged(row, rambled) if row["lang"] in new else row

        if any(cell.lang in new for cell, _ in journal.groups):
            journal.replace(current(row) for group in journal.groups for row in journal.rows(group))
        for code in new:
            identifier = plan.measurements.judge(code).identifier
            known = statistics.fmean(identifier(each.reference or "") for each in plan.test[code])
            noted[code] = {
                "identifier": identifier.name,
                "reference_acc": 100 * known if plan.kind == TRANSLATIONS else None,
            }
        self._folder.update(identifiers=noted)

    def _measure_differences(self) -> None:
        """For the analyses of dimensions, at the first seed and number of sentences."""
        plan, config = self._plan, self._plan.model.config
        arrays: dict[str, np.ndarray] = {}
        anchors, ks = plan.grid.anchors or (), plan.grid.ks or ()
        anchor = anchors[0] if len(anchors) == 1 else default_anchor(config)
        firsts = {c.lang: c for c in reversed(plan.candidates.contests) if c.setting}
        for code, contest in firsts.items():
            for setting in ("monolingual", *["parallel"] * plan.draws.aligned):
                if setting == "parallel" and code == plan.draws.source:
                    continue
                means = plan.measurements.means(contest._replace(setting=setting))
                difference = means.difference(anchor if setting == "monolingual" else None)
                arrays |= {f"{code}.{setting}": difference, f"{code}.barred": means.barred}
        if arrays:
            self._folder.add_differences(arrays)
            self._folder.update(
                analysis={"k": ks[0] if len(ks) == 1 else default_k(config), "anchor": anchor}
            )

    def _look_through_lens(self, cells: Sequence[Cell]) -> None:
        """The first test prompt, unsteered and under a cell of the paper's method."""
        plan, maker = self._plan, self._plan.maker
        papers = [cell for cell in cells if cell.setting and cell.lang == plan.codes[0]]
        if not papers or plan.model.mesh is not plan.model.meshes[0]:
            return
        cell = papers[0] if plan.grid.selects else papers[len(papers) // 2]
        if [view["cell"] for view in self._folder.record["lens"]] == [None, cell._asdict()]:
            return
        (tokens,) = maker.encode(cell, plan.test[cell.lang][:1])
        views = [
            {
                "cell": shown and shown._asdict(),
                **look_through(
                    plan.model,
                    tokens,
                    shown and maker.spec(shown),
                    _LENS_POSITIONS,
                )._asdict(),
            }
            for shown in (None, cell)
        ]
        self._folder.update(lens=views)
