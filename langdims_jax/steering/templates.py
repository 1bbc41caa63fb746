"""Prompt templates: the three that have names, or any text with {source} in it."""

import re

from langdims_jax.data.languages import language_code, language_name
from langdims_jax.errors import InputError

TEMPLATES = {
    "paper": "Translate an English sentence into a target language.\n"
    "English: {source}\nTarget language:",
    "plain": "Translate the sentence.\nEnglish: {source}\nTranslation:",
    "named": "Translate an English sentence into {language}.\nEnglish: {source}\n{language}:",
}


def template_text(template: str) -> str:
    text = TEMPLATES.get(template.casefold(), template)
    if "{source}" not in text:
        raise InputError(
            f"The template {template!r} has no {{source}} and is not one of {', '.join(TEMPLATES)}."
        )
    return text


def fill_template(template: str, source: str, lang: str | None = None) -> str:
    """Fills {source}, and {language} with the English name of `lang`. Other braces stay."""
    text, values = template_text(template), {"source": source}
    if "{language}" in text:
        if lang is None:
            raise InputError("The template has {language}, but no language was given.")
        values["language"] = language_name(language_code(lang))
    return re.sub(r"\{(source|language)\}", lambda match: values[match[1]], text)
