"""Generates for the rows of a prompt table, and returns or writes them with their outputs."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from langdims_jax.data.conversations import AnyPrompt, rewritten
from langdims_jax.data.languages import AUTO_LANG, ENGLISH, is_auto, language_code
from langdims_jax.data.prompts import row_language, row_prompt
from langdims_jax.data.rows import Row, same_name
from langdims_jax.errors import InputError
from langdims_jax.runtime.decoding import Decoding
from langdims_jax.runtime.model import LanguageModel
from langdims_jax.steering.control import Control
from langdims_jax.steering.edits import Steering
from langdims_jax.steering.generation import Job
from langdims_jax.steering.requests import without_auto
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
        default = lang and (AUTO_LANG if is_auto(lang) else language_code(lang))
        source_lang = source_lang or (control.source_lang if control else ENGLISH)
        text = template and template_text(template, source_lang)
        # Outside the chat template, or where a template takes it, `system` is a column like any.
        with_system = options.get("chat") is not False and "{system}" not in (text or "")
        if text and control and any(each.template for each in control.languages.values()):
            text = "{source}"  # the control brings its own prompt
        self.rows, given, prompts = list(rows), list[AnyPrompt](), list[AnyPrompt]()
        steerings: list[Any] = []
        for index, row in enumerate(rows):
            column = "source" if text and row.text("source") is not None else "prompt"
            given.append(prompt := row_prompt(row, column, with_system))
            code = _language(row, default, control) if control or names_language else None
            steerings.append(Steering(code, **overrides) if control and code else None)
            if code == AUTO_LANG:  # the output says what was found, for `score`
                from langdims_jax.metrics.user_language import user_language  # it loads fastText

                code = user_language(prompt) or language_code(source_lang)
                fields = {name: x for name, x in row.fields.items() if not same_name(name, "lang")}
                self.rows[index] = row._replace(fields=fields | {"lang": code})
            if text:
                own = template_fields(text, row)
                prompt = rewritten(
                    prompt, functools.partial(fill_template, text, lang=code, fields=own)
                )
            prompts.append(prompt)
        if control:  # by the user's own words, and not the template's
            steerings = without_auto(steerings, given, control)
        places = [row.place for row in rows]
        self.job = Job(model, prompts, control, steerings, decoding, places=places, **options)
        self.settings = {
            **dataclasses.asdict(decoding),
            "prompts": digest([[row.fields for row in rows], prompts]),
            "chat": [True, options["system"]] if options.get("system") else self.job.chat,
            "think": self.job.think,
            "control": control and control.digest(),
            "steering": digest([each and _stored(each) for each in steerings]),
        }

    def run(self, only: Iterable[int], batch_size: int | None) -> Iterator[tuple[int, Output]]:
        return ((done.request, done.output) for done in self.job.run(only, batch_size))


def _stored(steering: Steering) -> tuple:
    """Later fields count only where they are given, so that older files resume."""
    fields = dataclasses.astuple(steering)
    return fields[:4] if fields[4:] == (None, None) else fields


def _language(row: Row, default: str | None, control: Control | None) -> str | None:
    code = row_language(row, may_be_auto=True) or default or None
    try:
        return control.resolve(code) if control and code != AUTO_LANG else code
    except InputError as error:
        raise InputError(f"{row.place}: {error}") from error
