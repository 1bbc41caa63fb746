"""Several processes under jax.distributed. All run one program, and take the same decisions."""

import ipaddress
import itertools
import os
import socket
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np
from flax import serialization
from jax.experimental import multihost_utils

from langdims_jax.errors import InputError, require_range
from langdims_jax.store.identity import digest

_SMALL, _LARGE = 1 << 12, 1 << 22  # bytes that each process sends at a time; each size is compiled
_PATIENCE = 30  # seconds that a process which has failed waits for the others


def connect_hosts(
    coordinator: str | None = None, processes: int | None = None, process: int | None = None
) -> None:
    """Joins the processes of a job. Call it before anything else uses JAX.

    With no arguments, JAX finds the TPU pod or the Slurm job. With them, nothing is looked for.
    """
    given = [each is not None for each in (coordinator, processes, process)]
    if any(given) != all(given) or not (coordinator or ":0").rpartition(":")[2].isdigit():
        raise InputError("Give coordinator as HOST:PORT, with processes and process.")
    if processes is not None and process is not None:
        require_range("process", process, 0, processes - 1)
    if jax.distributed.is_initialized():
        return
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
    # Copies compile at different times, and would wait for each other to tune a program together.
    os.environ["XLA_FLAGS"] = f"--xla_gpu_shard_autotuning=false {os.environ.get('XLA_FLAGS', '')}"
    try:
        jax.distributed.initialize(
            coordinator,
            processes,
            process,
            cluster_detection_method="deactivate" if coordinator else None,
            coordinator_bind_address=coordinator and _bind_address(coordinator),
            shutdown_timeout_seconds=_PATIENCE,
        )
    except ValueError as error:
        raise InputError(
            f"No TPU pod or Slurm job was found ({error}) Give coordinator, processes and process."
        ) from error


def _bind_address(coordinator: str) -> str | None:
    """None is every interface. Debian gives a machine's own name an address that others lack."""
    name = coordinator.rpartition(":")[0]
    try:
        address = socket.gethostbyname(name)
    except OSError:  # such as an IPv6 address
        return coordinator
    is_hidden = ipaddress.ip_address(address).is_loopback and name not in (address, "localhost")
    return None if is_hidden else coordinator


def is_leader() -> bool:
    return jax.process_index() == 0


def gather(value: Any) -> list[Any]:
    """Every process's value, of lists, dicts, text, numbers and arrays. All must call this."""
    if jax.process_count() == 1:
        return [value]
    own = np.frombuffer(serialization.msgpack_serialize(value), np.uint8)
    sizes = multihost_utils.process_allgather(np.array(divmod(len(own), _LARGE))) @ [_LARGE, 1]
    step = _SMALL if sizes.max() <= 8 * _SMALL else _LARGE
    padded = np.pad(own, (0, -(-sizes.max() // step) * step - len(own))).reshape(-1, step)
    rows = np.concatenate([multihost_utils.process_allgather(part) for part in padded], axis=1)
    return [
        serialization.msgpack_restore(row[:size].tobytes())
        for row, size in zip(rows, sizes, strict=True)
    ]


def leaders(value: Any) -> Any:
    """The first process's value, for what may differ between machines, such as the time."""
    return gather(value if is_leader() else None)[0]


def require_same(what: str, describe: Callable[[], Any]) -> None:
    if jax.process_count() > 1 and len(set(gather(digest(describe())))) > 1:
        raise InputError(f"The hosts differ in {what}. Give all the same flags and files.")


def in_rounds(take: Callable[[], Iterable[Any]]) -> Iterator[Any]:
    """What all processes `take`, round by round, until none has more. A refusal reaches all."""
    kinds = {kind.__name__: kind for kind in InputError.__subclasses__()}
    while True:
        try:
            own: dict[str, Any] = {"items": list(take())}
        except InputError as error:
            own = {"kind": type(error).__name__, "message": str(error)}
        everyone = gather(own)
        if failed := [each for each in everyone if "message" in each]:
            raise kinds.get(failed[0]["kind"], InputError)(failed[0]["message"])
        if not (items := list(itertools.chain(*(each["items"] for each in everyone)))):
            return
        yield from items
