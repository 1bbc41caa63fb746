"""A model's tokenizer.

Importing transformers takes seconds, so the pipeline that it builds is cached, and later runs need
only the `tokenizers` library. Chat templates always go through transformers.
"""

import codecs
import functools
import itertools
import os
import re
from collections.abc import Sequence
from typing import Any

import tokenizers

from langdims_jax.data.conversations import AnyPrompt, as_messages
from langdims_jax.data.text import THINK, THOUGHT
from langdims_jax.errors import InputError
from langdims_jax.models.loading.checkpoint import Checkpoint
from langdims_jax.models.loading.tokenized import TokenizedTexts
from langdims_jax.models.loading.tokenizer_files import describe_tokenizer, load_reference
from langdims_jax.store.cache import remembered
from langdims_jax.store.identity import digest, versions

_BROKEN = "\ufffd"
# A byte-level vocabulary writes printable bytes as themselves, and the others from U+0100 on.
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
_BYTES = {chr(256 + _UNPRINTABLE.index(n) if n in _UNPRINTABLE else n): n for n in range(256)}
_SURROGATE = re.compile("[\ud800-\udfff]")


class Tokenizer:
    def __init__(self, checkpoint: Checkpoint, is_decoder: bool = False) -> None:
        self._folder = folder = checkpoint.tokenizer_folder
        key = [checkpoint.tokenizer_hash, checkpoint.read_json("config.json"), is_decoder]
        described = remembered(
            "tokenizers",
            digest([*key, versions()]),
            lambda: describe_tokenizer(folder, self._reference, is_decoder),
        )
        self.pipeline = tokenizers.Tokenizer.from_str(described["pipeline"])
        self.end_tokens = checkpoint.end_tokens | set(described["end_tokens"])

    @functools.cached_property
    def _reference(self) -> Any:
        return load_reference(self._folder)

    def encode(
        self, texts: Sequence[Any], chat: bool = False, think: bool = False
    ) -> list[list[int]]:
        """With `chat`, each is a user's turn or a conversation, and only the template adds special
        tokens."""
        if chat:
            texts = [self.as_chat(text, think) for text in texts]
        return self.encode_whole(texts, marked=not chat)

    def encode_whole(self, texts: Sequence[str], marked: bool) -> list[list[int]]:
        """Texts that are in their final form. If `marked`, each gets the special tokens."""
        return [_without_second_bos(each) for each in self._encode(texts, marked)]

    def encode_sentences(self, texts: Sequence[str], lang: str | None = None) -> TokenizedTexts:
        encodings = self._encode(texts, marked=True)
        return TokenizedTexts.join(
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

    def output_text(self, tokens: Sequence[int], keep_special: bool = False) -> str:
        """As `decode`, but without a last character of which only some bytes were written."""
        if _BROKEN not in (text := self.decode(tokens, keep_special)):
            return text
        if self._byte_tokens:
            return self.decode(self._with_valid_bytes(tokens), keep_special)
        names = "".join(self.pipeline.id_to_token(token) or "" for token in tokens[-3:])
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        decoder.decode(bytes(_BYTES.get(letter, 0) for letter in names))
        return text.removesuffix(_BROKEN) if decoder.getstate()[0] else text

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

    def as_chat(self, prompt: AnyPrompt, think: bool = False) -> str:
        if not self._reference.chat_template:
            raise InputError("This model has no chat template; run it without chat.")
        turns = [message._asdict() for message in as_messages(prompt)]
        try:
            asked = self._reference.apply_chat_template(
                turns, tokenize=False, add_generation_prompt=True, enable_thinking=think
            )
        except Exception as error:  # a template can raise anything
            raise InputError(
                f"The chat template in {self._folder} fails: {error}. Mend it, or run without chat."
            ) from error
        is_forced = not think and asked.rstrip().endswith(THINK)  # some have no switch
        return f"{asked}\n{THOUGHT}\n\n" if is_forced else asked

    def _encode(self, texts: Sequence[str], marked: bool) -> list[tokenizers.Encoding]:
        for stranger in (text for text in texts if not isinstance(text, str)):
            raise InputError(f"A text must be a string, not {stranger!r:.40}.")
        if broken := next(filter(_SURROGATE.search, texts), None):
            raise InputError(f"The text {broken[:30]!r} is not valid Unicode. Give it as UTF-8.")
        return self.pipeline.encode_batch_fast(list(texts), add_special_tokens=marked)

    @functools.cached_property
    def _byte_tokens(self) -> list[int]:
        """Each byte's token, in a vocabulary that falls back on bytes."""
        ids = [self.pipeline.token_to_id(f"<0x{byte:02X}>") for byte in range(256)]
        return [] if None in ids else [token or 0 for token in ids]

    def _with_valid_bytes(self, tokens: Sequence[int]) -> list[int]:
        """Such a vocabulary's decoder loses a whole run of bytes for one that is out of place."""
        byte_of = {token: byte for byte, token in enumerate(self._byte_tokens)}
        runs = [list(run) for _, run in itertools.groupby(tokens, byte_of.__contains__)]
        for run in runs:
            if run[0] in byte_of:
                content = bytes(map(byte_of.__getitem__, run))
                text, _ = codecs.utf_8_decode(content, "replace", run is not runs[-1])
                run[:] = map(self._byte_tokens.__getitem__, text.encode())
        return list(itertools.chain(*runs))


def _without_second_bos(encoding: tokenizers.Encoding) -> list[int]:
    """A prompt that was formatted by hand may start with the BOS that is also added to it."""
    ids = encoding.ids
    doubled = len(ids) > 1 and ids[0] == ids[1] and encoding.special_tokens_mask[:2] == [1, 0]
    return ids[1:] if doubled else ids


def shorten(tokens: list[int], most: int) -> list[int]:
    """At most so many tokens, of which the last is still the end token."""
    return [*tokens[:-1][: most - 1], *tokens[-1:]]
