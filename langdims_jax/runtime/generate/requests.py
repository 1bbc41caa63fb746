"""What a decoder is asked for, and what it gives back."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from langdims_jax.models.sites import UNEDITED
from langdims_jax.store.generations import LENGTH, STOP, Output


class Request(NamedTuple):
    prompt: list[int]
    max_new_tokens: int
    edit_id: int = UNEDITED
    edited: slice = slice(None)  # the positions that `edit_id` applies to
    seed: int = 0  # 64 bits
    fork: int = 0  # `edit_id` changes nothing inside this many blocks


class Completion(NamedTuple):
    request: int  # its index
    text: str
    tokens: list[int]
    ended: bool  # by an end token or a stop string, rather than by the length limit

    @property
    def output(self) -> Output:
        return Output(self.text, STOP if self.ended else LENGTH)


def by_prompt(
    requests: Sequence[Request] | Mapping[int, Request], indices: Iterable[int]
) -> list[list[int]]:
    groups: dict[tuple[int, ...], list[int]] = {}
    for index in indices:
        groups.setdefault(tuple(requests[index].prompt), []).append(index)
    return list(groups.values())
