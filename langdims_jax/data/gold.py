"""Questions with gold answers: SQuAD's layout, or a table with `answer`."""

from typing import Any

from langdims_jax.data.rows import Row
from langdims_jax.errors import InputError


def question_prompt(row: Row) -> str | None:
    """The row's `question`, after any `context`."""
    if not (question := (row.text("question") or "").strip()):
        return None
    context = (row.text("context") or "").strip().lstrip("\ufeff")
    return f"{context}\n\n{question}" if context else question


def gold_answers(row: Row) -> list[str]:
    """Under `answer` or `answers`: a text, a list of texts, or SQuAD's objects with a `text`."""

    def texts(value: Any) -> list[str]:
        if isinstance(value, dict):
            return texts(value.get("text"))
        if isinstance(value, list):
            return [text for each in value for text in texts(each)]
        return [(row._replace(fields={"answer": value}).text("answer") or "").strip()]

    return list(dict.fromkeys(filter(None, texts([row.value("answer"), row.value("answers")]))))


def by_id(rows: list[Row]) -> dict[str, Row]:
    """The same questions in another language have the same `id`."""
    found = {row.required_text("id"): row for row in rows}
    if len(found) < len(rows):
        raise InputError(f"{rows[0].path} gives two questions the same `id`.")
    return found
