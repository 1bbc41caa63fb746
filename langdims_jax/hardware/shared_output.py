"""An output that several hosts make together, or that lies in a bucket.

The first process writes it. Each of the others works in a private copy, which is thrown away, and
contributes only what its own devices made.
"""

import contextlib
import os
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax

from langdims_jax.errors import InputError
from langdims_jax.hardware.board import Board
from langdims_jax.hardware.hosts import gather, is_leader, leaders
from langdims_jax.store import buckets
from langdims_jax.store.journal import Sink, absorb_parts, as_they_come, parts_of


@contextlib.contextmanager
def shared_output(place: str | os.PathLike[str]) -> Iterator[str]:
    """The local path at which this process writes an output that may be at gs://, or that
    several hosts make together."""
    place = os.fspath(place)
    with contextlib.ExitStack() as stack:
        if not buckets.is_url(place):
            place = os.path.abspath(os.path.expanduser(place))  # noqa: PTH100, PTH111
            _require_visible(place)
        path = stack.enter_context(buckets.working_copy(place, keep=is_leader()))
        gather("copied")  # only now may the leader write
        yield path
    with Board().together():  # unlike a collective, it waits however long the leader writes
        pass


@contextlib.contextmanager
def contributing(folder: Path) -> Iterator[Path]:
    """Where this process writes its own files of a folder. At the end all are in its real place."""
    with Board().together():
        buckets.flush()  # a record goes before the results that it describes
    own = contextlib.nullcontext(folder) if is_leader() else buckets.contribution(folder)
    with Board().together(), own as path:
        yield path
        buckets.flush()


@contextlib.contextmanager
def pooled(path: Path, sink: Sink) -> Iterator[Callable[[Any], None]]:
    """Each host keeps a journal of its own rows of `path`. At the end the leader merges them."""
    if jax.process_count() == 1:
        yield sink.add_if_new
        return
    with contributing(parts_of(path)) as folder:
        folder.mkdir(parents=True, exist_ok=True)
        (own := as_they_come(folder / f"{uuid.uuid4().hex}.jsonl")).sync()
        yield own.add
        own.sync()
    with Board().together():
        if is_leader():
            buckets.fall_behind(parts_of(path))
            buckets.catch_up(parts_of(path))
            absorb_parts(path, sink)
            buckets.flush()
        else:
            buckets.fall_behind(path)


def _require_visible(place: str) -> None:
    if jax.process_count() == 1:
        return
    with buckets.probe(place, leaders(uuid.uuid4().hex), make=is_leader()) as probe:
        gather("made")
        if not all(gather(probe.exists())):
            raise InputError(
                f"Not every host sees {place}. Use a folder that they share, or a gs:// path."
            )
