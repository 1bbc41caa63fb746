"""Prompt templates: the three that have names, or any text with {source} in it."""

import re
from collections.abc import Mapping

from langdims_jax.data.languages import ENGLISH, language_code, language_name
from langdims_jax.errors import InputError

TEMPLATES = {
    "paper": "Translate an English sentence into a target language.\n"
    "English: {source}\nTarget language:",
    "plain": "Translate the sentence.\nEnglish: {source}\nTranslation:",
    "named": "Translate an English sentence into {language}.\nEnglish: {source}\n{language}:",
}


def template_text(template: str, source_lang: str = ENGLISH) -> str:
    """The text that `template` is or names. The named ones speak of `source_lang` sentences."""
    if text := TEMPLATES.get(template.casefold()):
        if source_lang == ENGLISH:  # spares the command line a slow look-up
            return text
        name = language_name(language_code(source_lang))
        article = "an" if re.match("[AEIO]|U[mrz]", name) else "a"
        return text.replace("an English", f"{article} English").replace("English", name)
    if "{source}" not in template:
        raise InputError(
            f"The template {template!r} has no {{source}} and is not one of {', '.join(TEMPLATES)}."
        )
    return template


def fill_template(
    template: str,
    source: str,
    lang: str | None = None,
    *,
    source_lang: str = ENGLISH,
    fields: Mapping[str, str] | None = None,
) -> str:
    """Fills {source}, {language} with the English name of `lang`, and any {name} in `fields`.

    Other braces stay.
    """
    text, values = template_text(template, source_lang), {**(fields or {}), "source": source}
    if "{language}" in text:
        if lang is None:
            raise InputError("The template has {language}, but no language was given.")
        values["language"] = language_name(language_code(lang))
    return re.sub(r"\{(\w+)\}", lambda match: values.get(match[1], match[0]), text)
