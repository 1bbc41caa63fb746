"""Data parallelism: each copy of a model takes a share of the work, on a thread of its own."""

import concurrent.futures
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax

from langdims_jax.hardware import hosts
from langdims_jax.runtime.model import Model

_FEWEST_ROWS = 16  # a step on fewer is no faster, so they are not worth loading another copy
_ROUND = 128  # results that a copy makes between two exchanges among hosts


def deal[Item](items: Sequence[Item], model: Model, run: int = 1) -> list[list[Item]]:
    """A share for each copy that is worth using. Runs of neighbours stay together."""
    count = max(1, min(model.shape.data, len(items) // _FEWEST_ROWS))
    run = max(1, min(run, len(items) // count))
    shares: list[list[Item]] = [[] for _ in range(count)]
    for index, item in enumerate(items):
        shares[index // run % count].append(item)
    return shares


def spread[Copy: Model, Share](
    model: Copy,
    shares: Sequence[Share],
    work: Callable[[Copy, Share], Iterable[Sequence[Any]]],
) -> Iterator[Any]:
    """The results of `work` on every share, as they finish. Every process gets them all,
    and those that have crossed hosts come as lists."""
    own = {
        number: iter(work(model.replica(number), share))
        for number, share in enumerate(shares)
        if model.meshes[number].local_devices
    }
    if jax.process_count() == 1 and len(own) == 1:
        yield from own[0]
        return
    with concurrent.futures.ThreadPoolExecutor(len(own) or 1) as pool:
        if jax.process_count() == 1:
            yield from _as_finished(pool, own.values())
            return

        def take(number: int) -> list[list[Any]]:
            results = [list(result) for result in itertools.islice(own[number], _ROUND)]
            # Hosts that share a copy get the same results, and the first of them speaks.
            speaker = model.meshes[number].devices.flat[0].process_index
            return results if speaker == jax.process_index() else []

        yield from hosts.in_rounds(lambda: itertools.chain(*pool.map(take, own)))


def _as_finished[Item](
    pool: concurrent.futures.Executor, streams: Iterable[Iterator[Item]]
) -> Iterator[Item]:
    pending = {pool.submit(next, stream, None): stream for stream in streams}
    while pending:
        future = next(concurrent.futures.as_completed(pending))
        stream = pending.pop(future)
        if (result := future.result()) is not None:
            pending[pool.submit(next, stream, None)] = stream
            yield result
