"""The tokenizers of M2M100 and NLLB, which mark each sentence with its language."""

import functools
import re
from collections.abc import Sequence
from pathlib import Path

from langdims_jax.data.languages import find_language, language_code, language_name
from langdims_jax.errors import InputError
from langdims_jax.models.loading.tokenized import TokenizedTexts
from langdims_jax.models.loading.tokenizer_files import load_reference

_NLLB_TAG = re.compile(r"[a-z]{3}_[A-Z][a-z]{3}")
_M2M100_NAMES = {"nb": "no", "nso": "ns", "zh-Hant": "zh"}


class MissingLanguage(InputError):
    """The model cannot read a language."""


class TaggedTokenizer:
    def __init__(self, folder: Path) -> None:
        self._reference = load_reference(folder)

    def encode_sentences(self, texts: Sequence[str], lang: str | None = None) -> TokenizedTexts:
        if lang is None:
            raise InputError("This model tags each sentence with its language; give `lang`.")
        self._reference.src_lang = self.tag(lang)
        encoded = self._reference(list(texts), return_special_tokens_mask=True, verbose=False)
        return TokenizedTexts.join(
            encoded.input_ids, encoded.special_tokens_mask, self._reference.unk_token_id
        )

    def tag(self, lang: str) -> str:
        code = language_code(lang)
        named = [tag for tag in self._tags if tag.casefold().startswith(f"{lang.casefold()}_")]
        found = (
            [tag for tag in self._tags if tag.casefold() == lang.casefold()]
            or [tag for tag in named + self._tags if find_language(tag) == code]
            or [tag for tag in self._tags if tag == _M2M100_NAMES.get(code)]
        )
        if not found:
            raise MissingLanguage(f"The model has no language tag for {language_name(code)}.")
        return found[0]

    @functools.cached_property
    def _tags(self) -> list[str]:
        if hasattr(self._reference, "lang_code_to_token"):
            return list(self._reference.lang_code_to_token)
        return sorted(filter(_NLLB_TAG.fullmatch, self._reference.get_added_vocab()))
