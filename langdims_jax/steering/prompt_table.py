"""Generates for the rows of a prompt table, and returns or writes them with their outputs."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from langdims_jax.data.languages import ENGLISH, language_code
from langdims_jax.data.prompts import row_language
from langdims_jax.data.tables import Row
from langdims_jax.errors import InputError
from langdims_jax.runtime.decoding import Decoding
from langdims_jax.runtime.model import LanguageModel
from langdims_jax.runtime.outputs import Fields, digest, write_rows
from langdims_jax.steering.control import Control
from langdims_jax.steering.edits import Steering
from langdims_jax.steering.generation import Job
from langdims_jax.steering.templates import fill_template, template_text

Progress = Callable[[int], object]


class PromptTable:
    """A row's own `lang` wins over `lang`. Without a control it only fills the template."""

    def __init__(
        self,
        model: LanguageModel,
        rows: Sequence[Row],
        control: Control | None,
        decoding: Decoding,
        *,
        lang: str | None,
        overrides: Mapping[str, Any],
        template: str | None,
        source_lang: str | None,
        chat: bool,
        allow_other_weights: bool,
    ) -> None:
        names_language = template is not None and "{language}" in template_text(template)
        if lang and not control and not names_language:
            raise InputError("A language was given, but no control to steer with.")
        default = language_code(lang) if lang else None
        self._model, self._rows = model, rows
        codes = [
            _language(row, default, control) if control or names_language else None for row in rows
        ]
        source_lang = source_lang or (control.source_lang if control else ENGLISH)
        text = template and template_text(template, source_lang)
        if text and control and any(each.template for each in control.languages.values()):
            text = "{source}"  # the control brings its own prompt
        prompts = [_prompt(row, text, code) for row, code in zip(rows, codes, strict=True)]
        steerings = [Steering(code, **overrides) if control and code else None for code in codes]
        self._job = Job(
            model,
            prompts,
            control,
            steerings,
            decoding,
            chat=chat,
            allow_other_weights=allow_other_weights,
            places=[row.place for row in rows],
        )
        self._settings = {
            **dataclasses.asdict(decoding),
            "prompts": digest([[row.fields for row in rows], prompts]),
            "chat": chat,
            "control": control and control.digest(),
            "steering": digest([each and dataclasses.astuple(each) for each in steerings]),
            "model": model.checkpoint.fingerprint,
            "dtype": model.dtype.name,
        }

    def run(self, batch_size: int | None, progress: Progress) -> list[Fields]:
        finished = {}
        for done in self._job.run(batch_size=batch_size):
            finished[done.request] = {**self._rows[done.request].fields, "output": done.text}
            progress(1)
        return [finished[index] for index in range(len(finished))]

    def run_to_file(
        self, path: Path, flags: Fields, batch_size: int | None, progress: Progress
    ) -> int:
        """Writes the rows that `path` lacks, and returns how many it had already."""
        return write_rows(
            path,
            [row.fields for row in self._rows],
            self._settings,
            {"model": self._model.describe(), "flags": flags},
            lambda missing: ((x.request, x.text) for x in self._job.run(missing, batch_size)),
            progress,
        )


def _language(row: Row, default: str | None, control: Control | None) -> str | None:
    code = row_language(row) or default
    try:
        return control.resolve(code) if control else code
    except InputError as error:
        raise InputError(f"{row.place}: {error}") from error


def _prompt(row: Row, template: str | None, code: str | None) -> str:
    column = "source" if template and row.text("source") is not None else "prompt"
    text = row.required_text(column)
    if not text.strip():
        raise InputError(f"{row.place}: the {column} is empty.")
    return fill_template(template, text, code, fields=row.texts) if template else text
