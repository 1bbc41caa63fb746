"""Which text must be left as the model writes it: code, JSON, URLs, and copied names and numbers.

An automaton over characters finds the first three. It is compiled into a table over tokens.
"""

import enum
import functools
import re
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int8

from langdims_jax.models.loading.tokenizer import Tokenizer

_DEEPEST = 8  # brackets of JSON that are counted
_OF_A_URL = re.compile(r"[^\s\"'<>()]")


class Mode(enum.IntEnum):
    """Those from URL on are verbatim. JSON + n is n brackets deeper."""

    PROSE = 0
    COLON = enum.auto()
    SLASH = enum.auto()  # after a colon
    URL = enum.auto()
    ONE_TICK = enum.auto()
    TWO_TICKS = enum.auto()
    INLINE_CODE = enum.auto()
    BLOCK = enum.auto()
    BLOCK_ONE_TICK = enum.auto()
    BLOCK_TWO_TICKS = enum.auto()
    BRACKET = enum.auto()  # which may open an array
    JSON = enum.auto()


MODES = Mode.JSON + _DEEPEST


@functools.cache
def after(mode: int, letter: str) -> int:
    if mode >= Mode.JSON:
        deeper = min(mode + (letter in "{[") - (letter in "}]"), MODES - 1)
        return deeper if deeper >= Mode.JSON else Mode.PROSE
    match mode, letter:
        case Mode.BLOCK_TWO_TICKS, "`":
            return Mode.PROSE
        case Mode.BLOCK | Mode.BLOCK_ONE_TICK | Mode.BLOCK_TWO_TICKS, _:
            return mode + 1 if letter == "`" else Mode.BLOCK
        case Mode.ONE_TICK | Mode.TWO_TICKS, "`":
            return Mode.TWO_TICKS if mode == Mode.ONE_TICK else Mode.BLOCK
        case Mode.ONE_TICK | Mode.INLINE_CODE, _:
            return Mode.PROSE if letter in "`\n" else Mode.INLINE_CODE
        case Mode.BRACKET, '"' | "{" | "[":
            return Mode.JSON + (letter != '"')
        case Mode.BRACKET, " " | "\n":
            return mode
        case Mode.URL, _ if _OF_A_URL.match(letter):
            return mode
        case Mode.COLON | Mode.SLASH, "/":
            return mode + 1
    opening = {"`": Mode.ONE_TICK, "{": Mode.JSON, "[": Mode.BRACKET, ":": Mode.COLON}
    return opening.get(letter, Mode.PROSE)


class TokenTables(NamedTuple):
    modes: Int8[np.ndarray, "modes vocab"]  # after the token
    opens: Bool[np.ndarray, " vocab"]  # a name or a number
    continues: Bool[np.ndarray, " vocab"]  # the word or number before it
    has_letters: Bool[np.ndarray, " vocab"]


@functools.lru_cache(maxsize=2)
def token_tables(tokenizer: Tokenizer, vocab_size: int) -> TokenTables:
    # After another token, since a decoder may drop a leading space.
    lead = tokenizer.encode_whole(["a"], marked=False)[0]
    pairs = tokenizer.pipeline.decode_batch([[*lead, token] for token in range(vocab_size)])
    skipped = len(tokenizer.decode(lead))
    pieces = [text[skipped:] for text in pairs]

    @functools.cache
    def through(shape: str) -> list[int]:
        return [functools.reduce(after, shape, mode) for mode in range(MODES)]

    modes = np.array([through(re.sub(r"\w+", "a", piece)) for piece in pieces], np.int8).T
    firsts = [piece.lstrip(" ")[:1] for piece in pieces]
    return TokenTables(
        np.ascontiguousarray(modes),
        np.array([first.isupper() or first.isdigit() for first in firsts]),
        np.array([piece[:1].isalnum() or piece[:1] in ("-", "\ufffd") for piece in pieces]),
        np.array([any(map(str.isalpha, piece)) or "\ufffd" in piece for piece in pieces]),
    )
