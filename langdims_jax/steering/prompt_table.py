"""Generates for the rows of a prompt table, and returns or writes them with their outputs."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from langdims_jax.data.languages import ENGLISH, language_code
from langdims_jax.data.prompts import row_language
from langdims_jax.data.rows import Row
from langdims_jax.errors import InputError
from langdims_jax.runtime.decoding import Decoding
from langdims_jax.runtime.model import LanguageModel
from langdims_jax.steering.control import Control
from langdims_jax.steering.edits import Steering
from langdims_jax.steering.generation import Job
from langdims_jax.steering.templates import fill_template, template_fields, template_text
from langdims_jax.store.generations import Output
from langdims_jax.store.identity import digest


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
        **options: Any,
    ) -> None:
        """`options` are those of a `Job`."""
        names_language = template is not None and "{language}" in template_text(template)
        if lang and not control and not names_language:
            raise InputError("A language was given, but no control to steer with.")
        default = language_code(lang) if lang else None
        codes = [
            _language(row, default, control) if control or names_language else None for row in rows
        ]
        source_lang = source_lang or (control.source_lang if control else ENGLISH)
        text = template and template_text(template, source_lang)
        if text and control and any(each.template for each in control.languages.values()):
            text = "{source}"  # the control brings its own prompt
        prompts = [_prompt(row, text, code) for row, code in zip(rows, codes, strict=True)]
        steerings = [Steering(code, **overrides) if control and code else None for code in codes]
        places = [row.place for row in rows]
        self.job = Job(model, prompts, control, steerings, decoding, places=places, **options)
        self.settings = {
            **dataclasses.asdict(decoding),
            "prompts": digest([[row.fields for row in rows], prompts]),
            "chat": self.job.chat,
            "think": self.job.think,
            "control": control and control.digest(),
            "steering": digest([each and dataclasses.astuple(each) for each in steerings]),
        }

    def run(self, only: Iterable[int], batch_size: int | None) -> Iterator[tuple[int, Output]]:
        return ((done.request, done.output) for done in self.job.run(only, batch_size))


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
    if not template:
        return text
    return fill_template(template, text, code, fields=template_fields(template, row))
