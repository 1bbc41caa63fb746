"""A sweep's report.html."""

import itertools
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from langdims_jax.data.languages import language_name
from langdims_jax.metrics.intervals import Bootstrap, Estimate
from langdims_jax.metrics.scores import HEADLINE, Scores, pool
from langdims_jax.report import steering_figures as figures
from langdims_jax.report.answers import answer_columns
from langdims_jax.report.cost import CostPoint, cost_pictures
from langdims_jax.report.figures import house_style
from langdims_jax.report.page import write_page
from langdims_jax.report.steering_figures import describe, method_label
from langdims_jax.steering.search.choosing import TEST, VALIDATION
from langdims_jax.steering.search.grid import Cell
from langdims_jax.steering.sweeps.analyses import points
from langdims_jax.steering.sweeps.folder import REPORT, SweepFolder
from langdims_jax.steering.sweeps.results import OVERALL, TableRow, mean_cost, table
from langdims_jax.steering.sweeps.task import TRANSLATIONS
from langdims_jax.steering.templates import template_text

_SAMPLE_SENTENCES, _SAMPLE_SETTINGS = 3, 16


class _Row(NamedTuple):
    label: str
    detail: str
    cells: list[Cell]
    scores: dict[str, dict[str, Estimate]]  # by language
    overall: dict[str, Estimate] | None
    pooled: Scores | None
    leads: list[Estimate]
    choices: dict[str, list[tuple[str, str]]]
    cost: dict[str, float]


def write_report(sweep: SweepFolder | str | os.PathLike[str]) -> Path:
    """Writes report.html from what a sweep's folder holds, and returns its path."""
    folder = sweep if isinstance(sweep, SweepFolder) else SweepFolder(sweep)
    record, settings = folder.record, folder.record["settings"]
    # Differences from one setting of several would invite picking it on the test set.
    papers = list(itertools.islice(table(folder, with_setting=True), 3))
    is_single = folder.selects or len({row.key.setting for row in papers}) == len(papers)
    is_single &= folder.kind == TRANSLATIONS
    baseline = papers[0] if papers and is_single and OVERALL in papers[0].scores else None
    costs, source = folder.costs, language_name(settings["source_lang"])
    tabled = list(table(folder))
    rows = [_row(folder, row, baseline, mean_cost(costs, row.cells)) for row in tabled]
    answers = answer_columns(folder, tabled)
    codes = [code for code in record["test_sizes"] if any(code in row.scores for row in rows)]
    found = {
        split: points(folder, split) * (folder.kind == TRANSLATIONS) for split in (TEST, VALIDATION)
    }
    with house_style():
        priced = [CostPoint(x.label, x.overall["acc"][0], x.cost) for x in rows if x.overall]
        cost_figures = list(cost_pictures(priced, source))
        sections = {
            "Layer and alpha": list(figures.maps(folder, found)),
            "Other choices": list(figures.curves(folder, found)),
            "The dimensions": list(figures.dimensions(folder)),
            "Logit lens": list(figures.lenses(folder)),
        }
    write_page(
        folder.path / REPORT,
        "steering.html",
        model=record["runs"][0]["model"]["name"],
        selects=folder.selects,
        measures_on_test=any(run.get("measures_on_test") for run in record["runs"]),
        identifiers=record.get("identifiers", {}),
        prompt=template_text(settings["template"], settings["source_lang"]),
        named_prompt=any(cell.kind.names_language for row in rows for cell in row.cells)
        and template_text(settings["named_template"], settings["source_lang"]),
        languages={code: language_name(code) for code in codes},
        sizes=record["test_sizes"],
        rows=rows,
        baseline=baseline and len(rows) > 1 and method_label(baseline.key),
        sections=sections,
        cost_figures=cost_figures,
        source=source,
        answers=list(zip(rows, answers, strict=True)),
        answer_headings=list(dict.fromkeys(itertools.chain(*sorted(answers, key=len)[::-1]))),
        has_references=folder.kind == TRANSLATIONS,
        samples=[sample for code in codes for sample in _samples(folder, rows, code)],
        record=json.dumps(
            {"settings": settings, "runs": record["runs"]}, indent=1, ensure_ascii=False
        ),
    )
    return folder.path / REPORT


def _row(
    folder: SweepFolder, row: TableRow, baseline: TableRow | None, cost: dict[str, float]
) -> _Row:
    scores = {name: _estimates(bootstrap) for name, bootstrap in row.scores.items()}
    overall, leads = row.scores.get(OVERALL), []
    if overall and baseline and row.key != baseline.key:
        leads = [
            overall.lead_over(baseline.scores[OVERALL], name) for name in ("acc_x_bleu", "chrf")
        ]
    alphas = [] if folder.selects else [cell.alpha for cell in row.cells if cell.alpha is not None]
    choices: dict[str, list[tuple[str, str]]] = {}
    for cell in row.cells if folder.selects and row.key.sentences else ():
        rivals = [each for each in folder.cells(VALIDATION) if each.contest == cell.contest]
        outputs = sum(len(folder.numbers(each, VALIDATION)) for each in rivals)
        effort = (
            f"seed {cell.seed}; {len(rivals)} settings, {outputs} outputs"
            if rivals
            else "as listed"
        )
        choices.setdefault(cell.lang, []).append((describe(cell._replace(sentences=None)), effort))
    return _Row(
        method_label(row.key),
        describe(row.key, alphas),
        row.cells,
        scores,
        scores.get(OVERALL),
        pool(overall.totals) if overall else None,
        leads,
        choices,
        cost,
    )


def _estimates(bootstrap: Bootstrap) -> dict[str, Estimate]:
    return {name: bootstrap.estimate(name) for name in HEADLINE}


def _samples(folder: SweepFolder, rows: Sequence[_Row], code: str) -> Iterator[dict[str, Any]]:
    rows = [row for row in rows if code in row.scores]
    rows = rows[:: -(-len(rows) // _SAMPLE_SETTINGS)]
    cells = (next(cell for cell in row.cells if cell.lang == code) for row in rows)
    columns = [list(folder.rows(cell, TEST, _SAMPLE_SENTENCES)) for cell in cells]
    for number, generations in enumerate(zip(*columns, strict=True)):
        yield {
            "code": code,
            "language": language_name(code),
            "first": number == 0,
            "source": generations[0]["source"],
            "reference": generations[0]["reference"],
            "outputs": [
                (row, each["output"].strip(), _marks(each, code))
                for row, each in zip(rows, generations, strict=True)
            ],
        }


def _marks(generation: dict[str, Any], code: str) -> list[str]:
    failures = [name.replace("_", " ") for name in generation["failures"]]
    is_foreign = not generation["success"] and "empty" not in failures
    return [f"not {language_name(code)}"] * is_foreign + failures
