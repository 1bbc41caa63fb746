"""Test sets: translation pairs from a corpus or from sacrebleu, or a table of any task."""

import contextlib
import logging
from collections.abc import Container, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from langdims_jax.data import folders
from langdims_jax.data.corpus import read_corpus
from langdims_jax.data.downloads import RELEASES, fetch_test_set, is_test_set, locate
from langdims_jax.data.gold import by_id, gold_answers, question_prompt
from langdims_jax.data.languages import find_language, is_language, language_name
from langdims_jax.data.prompts import has_header, read_columns, row_language
from langdims_jax.data.rows import Row
from langdims_jax.data.tables import MissingHeader, is_table
from langdims_jax.errors import InputError

PUBLIC_SET_SIZE = 100  # as in the dimensions paper
_REQUESTS = ("prompt", "question")
logger = logging.getLogger(__name__)


class Example(NamedTuple):
    source: str
    reference: str | None
    dataset: str = "corpus"
    row: Row | None = None  # of a task's table, for the template
    answers: Sequence[str] = ()  # the right ones, if the source is a question
    is_request: bool = False  # the source is a whole prompt, to be answered and not translated

    @property
    def place(self) -> str:
        return f"A sentence of {self.dataset}"


class Wanted(NamedTuple):
    """Which examples to read, and how."""

    codes: Sequence[str]
    source_lang: str
    splits: Sequence[str]  # in order of preference, where a language has several files
    size: int | None = None  # of each set in each language; None is all, or 100 of a public set
    source_field: str = "source"
    reference_field: str = "reference"
    ask_in_source: bool = False  # where questions come in several languages
    excluded: Container[str] = ()  # sources


def read_examples(sets: Sequence[str], wanted: Wanted) -> dict[str, list[Example]]:
    """Each language's examples, from every set that has the language."""
    examples: dict[str, list[Example]] = {code: [] for code in wanted.codes}
    for name in dict.fromkeys(sets):
        is_local = Path(name).expanduser().exists()
        public = not is_local and (name.casefold() in RELEASES or is_test_set(name))
        size = wanted.size or (PUBLIC_SET_SIZE if public else None)
        read = _read_published if public and is_test_set(name) else _read_files
        found = read(name, wanted)
        if not any(found.values()):
            languages = " or ".join(map(language_name, wanted.codes))
            raise InputError(
                f"{name} has nothing from {language_name(wanted.source_lang)} into {languages}."
            )
        for code in wanted.codes:
            if not (rows := found.get(code, [])):
                logger.warning("%s has no %s, and is left out for it.", name, language_name(code))
            rows = [row for row in rows if row.source not in wanted.excluded]
            drawn = np.random.default_rng(0).permutation(len(rows))[:size]
            examples[code] += [rows[index] for index in sorted(drawn)]
    if missing := [language_name(code) for code in wanted.codes if not examples[code]]:
        other = " that are not also test examples" if wanted.excluded else ""
        where = ", ".join(sets)
        raise InputError(f"There are no {' or '.join(missing)} examples in {where}{other}.")
    return examples


def _read_published(name: str, wanted: Wanted) -> dict[str, list[Example]]:
    return {
        code: [Example(*pair, name) for pair in fetch_test_set(name, wanted.source_lang, code)]
        for code in wanted.codes
    }


def _read_files(name: str, wanted: Wanted) -> dict[str, list[Example]]:
    path, source = locate(name), wanted.source_lang
    label = Path(name).name or name
    if translated := _translated_questions(path, label, wanted):
        return translated
    if rows := list(_task_rows(path, wanted)):
        return {
            code: [
                x
                for row, own in rows
                if own in (code, None) and (x := _example(row, label, wanted))
            ]
            for code in wanted.codes
        }
    try:
        corpus = read_corpus(path, [source], optional=wanted.codes, preferred=wanted.splits)
    except MissingHeader as error:
        columns = f"`{wanted.source_field}` and `{wanted.reference_field}`"
        raise InputError(f"{path} has no rows under {columns}, nor a column a language.") from error
    return {
        code: [Example(*pair, label) for pair in corpus.pairs(source, code)]
        for code in wanted.codes
        if corpus.has(code)
    }


def _task_rows(path: Path, wanted: Wanted) -> Iterator[tuple[Row, str | None]]:
    """Each row of a table with sources, or of a folder of such tables, and its language. A request
    without one serves all."""
    only = wanted.codes[0] if len(wanted.codes) == 1 else None
    tables = {path: only}
    if path.is_dir():
        named = {file: file.name.partition(".")[0] for file in sorted(path.glob("*"))}
        tables = {
            x: find_language(name) for x, name in named.items() if is_table(x) and is_language(name)
        }
        with contextlib.suppress(InputError):  # several tables of one split are a corpus's
            tables = tables or dict.fromkeys(folders.split_tables(path, None, wanted.splits), only)
    for table, default in tables.items():
        for row in _rows_with_sources(table, wanted):
            if not (code := row_language(row) or default) and not _is_request(row, wanted):
                raise InputError(f"{row.place} has no `lang` to say whose reference it holds.")
            yield row, code


def _translated_questions(path: Path, dataset: str, wanted: Wanted) -> dict[str, list[Example]]:
    """From a folder such as XQuAD's. The context stays in the source language, and the answers of
    both languages are right."""
    named = {find_language(Path(x.stem).suffix[1:]): x for x in sorted(path.glob("*.*.json"))}
    if wanted.source_lang not in named:
        return {}
    originals, found = read_columns(named[wanted.source_lang], ["question"]), {}
    if not originals or not question_prompt(originals[0]):
        return {}
    for code in filter(named.__contains__, wanted.codes):
        own, examples = by_id(read_columns(named[code], ["question"])), []
        for row in originals:
            if other := own.get(row.required_text("id")):
                question = (row if wanted.ask_in_source else other).value("question")
                fields = {"question": question, "answer": gold_answers(other) + gold_answers(row)}
                examples.append(_example(row._replace(fields=row.fields | fields), dataset, wanted))
        found[code] = list(filter(None, examples))
    return found


def _is_request(row: Row, wanted: Wanted) -> bool:
    named = (wanted.source_field, wanted.reference_field) != ("source", "reference")
    return not named and row.value("reference") is None and any(map(row.value, _REQUESTS))


def _rows_with_sources(path: Path, wanted: Wanted) -> list[Row]:
    columns = wanted.source_field, wanted.reference_field, *_REQUESTS
    if not is_table(path) and not has_header(path, columns):
        return []
    try:
        rows = read_columns(path, columns)
    except MissingHeader:
        return []
    # A corpus may have a `source` column too, which says where each pair came from.
    is_corpus = rows and wanted.source_lang in map(find_language, rows[0].columns)
    is_task = rows and any(rows[0].value(column) is not None for column in columns[:2])
    is_task = is_task or (rows and _is_request(rows[0], wanted))
    return rows if is_task and not is_corpus else []


def _example(row: Row, dataset: str, wanted: Wanted) -> Example | None:
    """None for a question that has no answer, among others that do."""
    if _is_request(row, wanted):
        prompt, answers = row.text("prompt") or question_prompt(row) or "", gold_answers(row)
        if not answers and any(row.value(name) is not None for name in ("answer", "answers")):
            return None
        return Example(prompt.strip(), next(iter(answers), None), dataset, row, answers, True)
    source, reference = (
        row.required_text(name).strip() for name in (wanted.source_field, wanted.reference_field)
    )
    if not source or not reference:
        raise InputError(f"{row.place}: the {'reference' if source else 'source'} is empty.")
    return Example(source, reference, dataset, row)
