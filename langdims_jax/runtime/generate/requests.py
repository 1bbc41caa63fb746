"""What a decoder is asked for, and what it gives back."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from langdims_jax.models.sites import UNEDITED, EditIds
from langdims_jax.runtime.generate.guard import Marks
from langdims_jax.store.generations import LENGTH, STOP, Output


class Request(NamedTuple):
    prompt: list[int]
    max_new_tokens: int
    edit_ids: EditIds = (UNEDITED,)
    seed: int = 0  # 64 bits
    fork: int = 0  # its edits change nothing inside this many blocks
    scored: bool = False  # its tokens' log-probabilities are wanted
    streamed: bool = False  # its output so far is wanted after each token
    marks: Marks = Marks()  # how its guard starts
    fallback: Request | None = None  # takes its place if it drifts before it shows the language


class Completion(NamedTuple):
    request: int  # its index
    text: str
    tokens: list[int]
    ended: bool | None  # by an end token or a stop string, and not by the limit; None if it goes on
    log_probs: list[float] | None = None

    @property
    def output(self) -> Output:
        scores = () if self.log_probs is None else (self.tokens, self.log_probs)
        return Output(self.text, STOP if self.ended else LENGTH, *scores)


def by_prompt(
    requests: Sequence[Request] | Mapping[int, Request], indices: Iterable[int]
) -> list[list[int]]:
    groups: dict[tuple[int, ...], list[int]] = {}
    for index in indices:
        groups.setdefault(tuple(requests[index].prompt), []).append(index)
    return list(groups.values())
