"""Opens a corpus with the languages that a search can use."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from langdims_jax.data.corpus import Corpus, read_corpus
from langdims_jax.data.downloads import QUESTIONS
from langdims_jax.data.languages import language_code, language_name
from langdims_jax.data.prompts import read_prompts
from langdims_jax.errors import InputError
from langdims_jax.steering.measure.draws import KOJIMA_LANGUAGES
from langdims_jax.steering.methods import get_method
from langdims_jax.steering.recipe import Recipe

CorpusLike = str | os.PathLike[str] | Corpus | Mapping[str, Sequence[str]]


def language_codes(langs: str | Sequence[str]) -> list[str]:
    names = langs.split(",") if isinstance(langs, str) else langs
    if not (codes := list(dict.fromkeys(language_code(name) for name in names if name))):
        raise InputError("No language was given.")
    return codes


def open_corpus(
    corpus: CorpusLike,
    codes: Sequence[str],
    recipe: Recipe,
    methods: Sequence[str],
    split: str | None = None,
    optional: Sequence[str] = (),
) -> Corpus:
    """The targets, and what the corpus has of the other languages that the methods can use."""
    wanted = [recipe.source_lang, *optional]
    if any(get_method(method).on_neurons for method in methods):
        codes = [*codes, *map(language_code, recipe.contrast_langs or ())]
        wanted += KOJIMA_LANGUAGES if recipe.contrast_langs is None else ()
    if isinstance(corpus, Mapping):
        corpus = Corpus({language_code(lang): lines for lang, lines in corpus.items()})
    elif not isinstance(corpus, Corpus):
        return read_corpus(corpus, codes, optional=wanted, split=split)
    if missing := [code for code in codes if code not in corpus.lines]:
        raise InputError(f"The corpus has no {', '.join(map(language_name, missing))}.")
    return corpus


def open_for_search(
    corpus: CorpusLike, codes: Sequence[str], recipe: Recipe, split: str | None = None
) -> Corpus:
    """A self-taught method can do without the targets, and for chat a file holds prompts."""
    source, methods = language_code(recipe.source_lang), recipe.methods
    if recipe.task == "chat" and isinstance(corpus, str | os.PathLike):
        if (path := Path(corpus).expanduser()).is_file():
            prompts = [row.required_text("prompt") for row in read_prompts(path)]
            corpus = Corpus({source: prompts}, {source: str(path)})
        elif corpus == "questions" and not path.exists():
            corpus = QUESTIONS
    self_taught = [get_method(name).self_taught for name in methods]
    if not any(self_taught):
        return open_corpus(corpus, codes, recipe, methods, split)
    required = [source] if all(self_taught) else []
    return open_corpus(corpus, required, recipe, methods, split, optional=codes)
