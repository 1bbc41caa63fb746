"""Reads the formats whose rows name their own fields: JSON, JSON Lines, Parquet and TMX."""

import itertools
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from langdims_jax.data.rows import Row
from langdims_jax.data.text import opener, require_readable_size, table_lines
from langdims_jax.errors import InputError

_XML_LANG = "{http://www.w3.org/XML/1998/namespace}lang"
_MARKUP = ("bpt", "ept", "it", "ph", "ut")  # TMX's wrappers of a document's own codes


def read_json(path: Path) -> Iterator[Row]:
    """An object a line, or one array of objects, which an object may wrap. Those count from 1."""
    lines = ((number, line) for number, line in enumerate(table_lines(path), 1) if line.strip())
    if not (start := list(itertools.islice(lines, 2))):
        return
    first = start[0][1].strip()
    if start[1:] and first.startswith("{") and (first.endswith("}") or path.suffix == ".jsonl"):
        found: Any = ((n, _parsed(path, n, line)) for n, line in itertools.chain(start, lines))
    else:
        whole = _parsed(path, 1, "".join(table_lines(path)))
        if isinstance(whole, dict) and (questions := _squad_questions(path, whole)):
            whole = questions
        elif isinstance(whole, dict):
            lists = [x for x in whole.values() if isinstance(x, list) and x and type(x[0]) is dict]
            whole = lists[0] if len(lists) == len(whole) == 1 else [whole]
        found = enumerate(whole if isinstance(whole, list) else [whole], 1)
    for number, fields in found:
        if not isinstance(fields, dict):
            raise InputError(f"{path}, line {number}: each row must be one JSON object.")
        yield Row(path, number, fields)


def _squad_questions(path: Path, whole: dict[str, Any]) -> list[dict[str, Any]]:
    """SQuAD nests questions in paragraphs, and those in articles."""
    match whole.get("data"):
        case [{"paragraphs": _}, *_] as articles:
            try:
                return [
                    {
                        "id": asked.get("id"),
                        "context": paragraph["context"],
                        "question": asked["question"],
                        "answer": [each["text"] for each in asked.get("answers", ())],
                    }
                    for article in articles
                    for paragraph in article["paragraphs"]
                    for asked in paragraph["qas"]
                ]
            except (KeyError, TypeError, AttributeError) as error:
                raise InputError(f"{path} departs from SQuAD's layout: {error!r}.") from error
    return []


def _parsed(path: Path, line: int, text: str) -> Any:
    try:
        value = json.loads(text.rstrip())
        if "\\ud" in text or "\\uD" in text:
            json.dumps(value, ensure_ascii=False).encode()  # refuses half a surrogate pair
    except (ValueError, RecursionError) as error:
        line += getattr(error, "lineno", 1) - 1
        reason = getattr(error, "msg", error)
        raise InputError(f"{path}, line {line}: not a line of JSON ({reason}).") from error
    return value


def read_parquet(path: Path) -> Iterator[Row]:
    import pyarrow.parquet  # slow to import, and rarely needed

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            require_readable_size(path, sum(group.total_byte_size for group in groups))
            # Through JSON, since a row may be written out again, with its dates and bytes.
            batches = (json.dumps(x.to_pylist(), default=str) for x in file.iter_batches(4096))
            for number, fields in enumerate(
                itertools.chain.from_iterable(map(json.loads, batches))
            ):
                yield Row(path, number + 1, fields)
    except (OSError, pyarrow.ArrowException) as error:
        raise InputError(f"Cannot read {path} as Parquet: {error}") from error


def read_tmx(path: Path) -> Iterator[Row]:
    """A row for each translation unit, with a column for each language."""
    try:
        with opener(path)("rb") as file:
            units = (each for _, each in ElementTree.iterparse(file) if _tag(each) == "tu")
            for number, unit in enumerate(units, 1):
                require_readable_size(path, file.tell())
                variants = ((x, x.find("{*}seg")) for x in unit.iterfind("{*}tuv"))
                fields = {
                    variant.get(_XML_LANG, variant.get("lang", "")).casefold(): _spoken(segment)
                    for variant, segment in variants
                    if segment is not None
                }
                yield Row(path, number, fields)
                unit.clear()
    except (OSError, EOFError, zlib.error, ElementTree.ParseError) as error:
        raise InputError(f"Cannot read {path} as TMX: {error}") from error


def _tag(element: ElementTree.Element) -> str:
    return element.tag.rpartition("}")[2]


def _spoken(element: ElementTree.Element) -> str:
    inner = (("" if _tag(x) in _MARKUP else _spoken(x)) + (x.tail or "") for x in element)
    return (element.text or "") + "".join(inner)
