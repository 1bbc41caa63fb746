"""A model's tokenizer, exactly as transformers builds it.

Importing transformers takes seconds, so the pipeline that it builds is cached, and later runs need
only the `tokenizers` library. Chat templates always go through transformers.
"""

import functools
import hashlib
import importlib.metadata
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tokenizers

from langdims_jax.errors import InputError
from langdims_jax.models.sentences import Sentences
from langdims_jax.storage import cache_folder, write_atomically

_FILES = ("tokenizer*", "vocab.*", "*.model", "merges.txt", "*_tokens*.json", "config.json")
_VOCABULARIES = ("tokenizer.json", "vocab.*", "*.model")

_BROKEN = "\ufffd"
# A byte-level vocabulary writes printable bytes as themselves, and the others from U+0100 on.
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
_BYTES = {chr(256 + _UNPRINTABLE.index(n) if n in _UNPRINTABLE else n): n for n in range(256)}


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        files = sorted({path for name in _FILES for path in folder.glob(name) if path.is_file()})
        if not any(path.match(name) for path in files for name in _VOCABULARIES):
            raise InputError(f"The model in {folder} has no tokenizer.json.")
        digest = hashlib.sha256(importlib.metadata.version("transformers").encode())
        for path in files:
            digest.update(path.read_bytes())
        cached = cache_folder("tokenizers") / f"{digest.hexdigest()}.json"
        if not cached.exists():
            write_atomically(cached, self._reference.backend_tokenizer.to_str().encode())
        self.pipeline = tokenizers.Tokenizer.from_file(str(cached))
        self.pipeline.no_padding()
        self.pipeline.no_truncation()

    @functools.cached_property
    def _reference(self) -> Any:
        return load_reference(self._folder)

    def encode(self, texts: Sequence[str], chat: bool = False) -> list[list[int]]:
        """With `chat`, each text is a user's turn, and only the template adds special tokens."""
        if chat:
            texts = [self._as_chat(text) for text in texts]
        encodings = self.pipeline.encode_batch_fast(list(texts), add_special_tokens=not chat)
        return [_without_second_bos(encoding) for encoding in encodings]

    def encode_sentences(self, texts: Sequence[str], lang: str | None = None) -> Sentences:
        encodings = self.pipeline.encode_batch_fast(list(texts))
        return Sentences.join(
            [each.ids for each in encodings],
            [each.special_tokens_mask for each in encodings],
            self.unknown,
        )

    @functools.cached_property
    def unknown(self) -> int | None:
        """The special token that a hieroglyph becomes, in a vocabulary that cannot spell it."""
        added = self.pipeline.get_added_tokens_decoder()
        ids = self.pipeline.encode("\U00013000", add_special_tokens=False).ids
        return ids[-1] if ids and ids[-1] in added else None

    def decode(self, tokens: Sequence[int], keep_special: bool = False) -> str:
        return self.pipeline.decode(tokens, skip_special_tokens=not keep_special)

    def piece(self, token: int, before: Sequence[int]) -> str:
        """The text that a token adds. Part of a character shows as bytes, unless it ends one."""
        context = list(before[-3:])
        old, new = (
            self.decode(tokens, keep_special=True) for tokens in (context, [*context, token])
        )
        if _BROKEN in self.decode([token]):
            old = old.rstrip(_BROKEN)
        added = new[len(os.path.commonprefix([old, new])) :]
        if added and _BROKEN not in added:
            return added
        name = self.pipeline.id_to_token(token) or f"<id {token}>"
        if name.startswith("<") or not set(name) <= _BYTES.keys():
            return name
        return f"<{bytes(map(_BYTES.__getitem__, name)).hex(' ').upper()}>"

    def _as_chat(self, text: str) -> str:
        if not self._reference.chat_template:
            raise InputError("This model has no chat template; run it without chat.")
        return self._reference.apply_chat_template(
            [{"role": "user", "content": text}], tokenize=False, add_generation_prompt=True
        )


def load_reference(folder: Path) -> Any:
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError, ImportError) as error:
        raise InputError(f"The tokenizer in {folder} does not load: {error}") from error


def _without_second_bos(encoding: tokenizers.Encoding) -> list[int]:
    """A prompt that was formatted by hand may start with the BOS that is also added to it."""
    ids = encoding.ids
    doubled = len(ids) > 1 and ids[0] == ids[1] and encoding.special_tokens_mask[:2] == [1, 0]
    return ids[1:] if doubled else ids


def shorten(tokens: list[int], most: int) -> list[int]:
    """At most so many tokens, of which the last is still the end token."""
    return [*tokens[:-1][: most - 1], *tokens[-1:]]
