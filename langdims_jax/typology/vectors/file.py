"""One language's vectors, written batch by batch and in any order."""

import contextlib
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from langdims_jax.store.files import open_atomically


class VectorFile:
    """It is opened for its first batch, and gets its name with the last. Leaving it as a context
    before that removes it. `record` keeps the record of how it is made."""

    def __init__(
        self,
        path: Path,
        shape: tuple[int, int, int],
        record: Callable[[], contextlib.AbstractContextManager[Any]],
    ) -> None:
        self._path, self._shape, self._record, self._left = path, shape, record, shape[1]
        self._open, self._lock = contextlib.ExitStack(), threading.Lock()

    def __exit__(self, *error: Any) -> None:
        self._open.__exit__(*error)

    def write(self, row: int, vectors: Float[np.ndarray, "layers+1 batch width"]) -> None:
        _, count, width = self._shape
        with self._lock:
            if self._left == count:
                self._open.enter_context(self._record())
                self._file = self._open.enter_context(open_atomically(self._path))
                header = {"descr": "<f4", "fortran_order": False, "shape": self._shape}
                np.lib.format.write_array_header_1_0(self._file, header)
                self._start = self._file.tell()
            for layer, own in enumerate(vectors):
                self._file.seek(self._start + (layer * count + row) * 4 * width)
                self._file.write(own.data)
            self._left -= vectors.shape[1]
            if not self._left:
                self._open.close()
