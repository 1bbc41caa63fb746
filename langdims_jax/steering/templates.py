"""Prompt templates: the three that have names, or any text with {source} in it."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from langdims_jax.data.languages import ENGLISH, language_code, language_name
from langdims_jax.data.rows import Row
from langdims_jax.errors import InputError

if TYPE_CHECKING:  # it imports NumPy, which --help should not wait for
    from langdims_jax.data.examples import Example

TEMPLATES = {
    "paper": "Translate an English sentence into a target language.\n"
    "English: {source}\nTarget language:",
    "plain": "Translate the sentence.\nEnglish: {source}\nTranslation:",
    "named": "Translate an English sentence into {language}.\nEnglish: {source}\n{language}:",
}
_CODE = re.compile(
    r"`|\b(?:(?:python|json|yaml|xml|html|css|sql|bash|regex|(?:java|type)script)\b|c\+\+|c#)",
    re.IGNORECASE | re.ASCII,
)
_FIELD = re.compile(r"\{(\{\w[\w -]*\})\}|\{(\w[\w -]*)\}")


def speaks_of_code(message: str) -> bool:
    """Told to answer such a request in another language, a small model often translates it."""
    return bool(_CODE.search(message))


def template_text(template: str, source_lang: str = ENGLISH) -> str:
    """The text that `template` is or names. The named ones speak of `source_lang` sentences."""
    if text := TEMPLATES.get(template.casefold()):
        if source_lang == ENGLISH:  # spares the command line a slow look-up
            return text
        name = language_name(language_code(source_lang))
        article = "an" if re.match("[AEIO]|U[mrz]", name) else "a"
        return text.replace("an English", f"{article} English").replace("English", name)
    if "source" not in _names(template):
        raise InputError(
            f"The template {template!r} has no {{source}} and is not one of {', '.join(TEMPLATES)}."
        )
    return template


def with_language(template: str, code: str, source_lang: str) -> str:
    """The template with its {language} filled in, and the rest still open."""
    return template_text(template, source_lang).replace("{language}", language_name(code))


def fill_template(
    template: str,
    source: str,
    lang: str | None = None,
    *,
    source_lang: str = ENGLISH,
    fields: Mapping[str, object] | None = None,
) -> str:
    """Fills {source}, {language} with the English name of `lang`, and any {name} in `fields`.

    Another {name} is refused. {{name}} stands for that text, and other braces stay as they are.
    """
    text, values = template_text(template, source_lang), {**(fields or {}), "source": source}
    if "language" in _names(text):
        if lang is None:
            raise InputError("The template has {language}, but no language was given.")
        values["language"] = language_name(language_code(lang))
    if missing := [name for name in _names(text) if values.get(name) is None]:
        raise InputError(_no_column(missing[0], "there is"))
    return _FIELD.sub(lambda found: found[1] or str(values[found[2]]), text)


class Prompter(NamedTuple):
    """How examples become prompts."""

    template: str
    named_template: str
    source_lang: str
    chat: bool

    def __call__(self, code: str, example: Example, named: bool) -> str:
        text = self.named_template if named else self.template
        own = template_fields(text, example.row)
        return fill_template(text, example.source, code, source_lang=self.source_lang, fields=own)


def template_fields(template: str, row: Row | None) -> dict[str, str]:
    """What a table's row has for the template's other names."""
    names = _names(template_text(template)) - {"source", "language"} if row else set()
    fields = {name: text for name in names if row and (text := row.text(name)) is not None}
    if row and (missing := names - fields.keys()):
        raise InputError(_no_column(min(missing), f"{row.place} has"))
    return fields


def _names(text: str) -> set[str]:
    return {name for _, name in _FIELD.findall(text) if name}


def _no_column(name: str, subject: str) -> str:
    return (
        f"The template has {{{name}}}, but {subject} no such column. To keep it as text, write "
        f"{{{{{name}}}}}."
    )
