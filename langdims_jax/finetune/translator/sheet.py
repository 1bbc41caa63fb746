"""A workbook of translations for a speaker to correct. Its first two columns are a corpus."""

from collections.abc import Sequence
from pathlib import Path

import openpyxl
from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE
from openpyxl.styles import Alignment, Font

from langdims_jax.errors import InputError
from langdims_jax.finetune.data.pairs import Pair
from langdims_jax.finetune.evaluation import nearest_pairs
from langdims_jax.finetune.training import GLOSS, NETWORK
from langdims_jax.finetune.translator.choice import sureness
from langdims_jax.finetune.translator.translation import Translation
from langdims_jax.runtime.replicas import all_outputs
from langdims_jax.store.files import has_content, open_atomically
from langdims_jax.store.generations import LENGTH, read_generations
from langdims_jax.store.record import exclusive

KNOWN = "train.jsonl"  # beside the model's folder, as only a draft needs its pairs in there
_MORE = ("alternatives", "confidence", "dictionary words", "nearest source", "nearest translation")
_ALTERNATIVES = 3
type Cell = str | int | None


def write_sheet(path: Path, job: Translation, batch_size: int | None = None) -> int:
    """Returns how many translations the token limit cut."""
    with exclusive(path):
        if has_content(path):  # it may hold a speaker's work
            raise InputError(f"{path} exists already. Choose another output, or delete it.")
        outputs = dict(all_outputs(job.run_network(batch_size=batch_size)))
        stored = job.model.checkpoint.folder.parent / KNOWN
        known = [Pair(**row) for row in read_generations(stored)] if job.choice.langs else []
        nearest = nearest_pairs(known, job.texts) if known else [(None, 0.0)] * len(job.texts)
        rows = [_row(job, n, outputs[n], *found) for n, found in enumerate(nearest)]
        _save(path, [[*(job.choice.langs or ("source", "translation")), *_MORE], *rows])
    return sum(job.output(n, x).finish_reason == LENGTH for n, x in outputs.items())


def _row(
    job: Translation, index: int, network: str, nearest: Pair | None, familiarity: float
) -> list[Cell]:
    source, drafts, drafter = job.texts[index], job.drafts[index], job.preparation.drafter
    given, others, terms = str(job.output(index, network)), [], []
    if drafter:
        others = [job.output(index, network, NETWORK), *(draft.text for draft in drafts)]
        others.append(job.output(index, network, GLOSS))
        terms = [f"{term} → {word}" for term, word in drafter.terms_used(source, given)]
    others = [text for text in dict.fromkeys(others) if text and text != given]
    is_rated = job.choice.confidence and (drafts or nearest)
    confidence = job.choice.expected_chrf(sureness(drafts, familiarity)) if is_rated else None
    return [
        source,
        given,
        "\n".join(others[:_ALTERNATIVES]),
        None if confidence is None else round(confidence),
        "\n".join(terms),
        *(nearest or (None, None)),
    ]


def _save(path: Path, rows: Sequence[Sequence[Cell]]) -> None:
    book = openpyxl.Workbook()
    sheet, wrapped = book.active, Alignment(wrap_text=True, vertical="top")
    for line, row in enumerate(rows, 1):
        for column, value in enumerate(row, 1):
            cell = sheet.cell(line, column)
            if isinstance(value, str):
                cell.value = ILLEGAL_CHARACTERS_RE.sub(lambda x: f"_x{ord(x[0]):04X}_", value)
                cell.data_type, cell.number_format = "s", "@"  # never a formula, even once edited
            else:
                cell.value = value
            cell.alignment = wrapped
    for cell in sheet[1]:
        cell.font = Font(bold=True)
        sheet.column_dimensions[cell.column_letter].width = 12 if cell.value == _MORE[1] else 40
    sheet.freeze_panes, sheet.auto_filter.ref = "A2", sheet.dimensions
    with open_atomically(path) as file:
        book.save(file)
