"""Counters and short notes that all copies of a job share, without stepping together.

On several hosts they lie in the key-value store of JAX's coordinator.
"""

import contextlib
import itertools
import json
import threading
from collections.abc import Iterator
from typing import Any

import jax
from jax._src import distributed

from langdims_jax.errors import InputError

_PAUSE = 250  # milliseconds, after which one who waits looks for a failure or a signal
_END = "end"
_numbers = itertools.count()


class Board:
    """All processes must make their boards in one order."""

    def __init__(self) -> None:
        self._store: Any = distributed.global_state.client if jax.process_count() > 1 else _Local()
        self._folder = f"langdims/{next(_numbers)}/"

    def count(self, key: str, step: int = 1) -> int:
        """Adds to a counter, and returns the sum."""
        return self._store.key_value_increment(self._folder + key, step)

    def post(self, key: str, note: Any) -> None:
        self._store.key_value_set(self._folder + key, json.dumps(note), allow_overwrite=True)

    def read(self, key: str, wait: bool = False) -> Any:
        """A note, or None if there is none yet. With `wait`, it is given a moment to come."""
        key = self._folder + key
        try:
            if wait:
                return json.loads(self._store.blocking_key_value_get(key, _PAUSE))
            return json.loads(self._store.key_value_try_get(key))
        except KeyError:
            return None
        except jax.errors.JaxRuntimeError as error:
            if not str(error).startswith(("NOT_FOUND", "DEADLINE_EXCEEDED")):
                raise
            return None

    def read_all(self, folder: str) -> list[Any]:
        return [json.loads(x) for _, x in self._store.key_value_dir_get(f"{self._folder}{folder}/")]

    def wait_for(self, key: str) -> Any:
        while (note := self.read(key, wait=True)) is None:
            self.raise_failure()
        return note

    def fail(self, error: BaseException) -> None:
        """Tells the others. Only the first failure counts."""
        message = str(error)
        if not isinstance(error, InputError):
            message = f"Process {jax.process_index()} stopped: {error!r}"
        if self.count("failures") == 1:
            self.post(_END, {"kind": type(error).__name__, "message": message})

    def raise_failure(self) -> None:
        if failure := self.read(_END):
            kinds = {kind.__name__: kind for kind in InputError.__subclasses__()}
            raise kinds.get(failure["kind"], InputError)(failure["message"])

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Ends once every process has left it, or has failed in it."""
        try:
            yield
        except BaseException as error:
            self.fail(error)
            raise
        if self.count("finished") == jax.process_count():
            self.post(_END, {})
        self.wait_for(_END)
        self.raise_failure()


class _Local:
    """The coordinator's calls, for the threads of one process."""

    def __init__(self) -> None:
        self._notes: dict[str, Any] = {}
        self._changed = threading.Condition()

    def key_value_increment(self, key: str, step: int) -> int:
        with self._changed:
            self._notes[key] = total = self._notes.get(key, 0) + step
        return total

    def key_value_set(self, key: str, note: str, allow_overwrite: bool) -> None:
        with self._changed:
            self._notes[key] = note
            self._changed.notify_all()

    def key_value_try_get(self, key: str) -> str:
        return self._notes[key]

    def blocking_key_value_get(self, key: str, milliseconds: int) -> str:
        with self._changed:
            self._changed.wait_for(lambda: key in self._notes, milliseconds / 1000)
        return self._notes[key]

    def key_value_dir_get(self, folder: str) -> list[tuple[str, str]]:
        with self._changed:
            return [each for each in self._notes.items() if each[0].startswith(folder)]
