"""Compiles modules, and keeps the programs between runs."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
from jax._src.compilation_cache import decompress_executable
from jax.experimental.compilation_cache import compilation_cache
from jaxtyping import Array

from langdims_jax.hardware.step_sizes import StepSizes
from langdims_jax.store.cache import cache_folder


def into_stages(blocks: list[Any], sizes: StepSizes, even: bool = True) -> list[list[Any]]:
    """Equal runs of blocks, so that one program serves them all. Unless they must be `even`, the
    last is shorter where equal ones would take too many calls."""
    span = max(n for n in range(1, sizes.layers_per_call + 1) if len(blocks) % n == 0)
    if not even and 2 * span <= sizes.layers_per_call:
        span = sizes.layers_per_call
    return [blocks[start : start + span] for start in range(0, len(blocks), span)]


def compile_module(function: Callable, module: Any, out_shardings: Any, **options: Any) -> Callable:
    """Jits a function of a module as one of its bare arrays, which are far quicker to pass."""
    structure = jax.tree.structure(module)

    def program(arrays: list[Array], *arguments: Any) -> Any:
        return function(jax.tree.unflatten(structure, arrays), *arguments)

    program.__name__ = function.__name__
    return jax.jit(program, out_shardings=out_shardings, **options)


def enable_compilation_cache() -> None:
    """Keeps compiled programs between runs, unless the user has set up a cache of their own.

    On several hosts only the first would write it, and then load what the others compile. On a CPU
    those two programs order their collectives differently and wait for each other for ever.
    """
    if jax.process_count() > 1:
        if jax.default_backend() == "cpu":  # where each host has its own keys, even in a shared one
            jax.config.update("jax_enable_compilation_cache", False)
            compilation_cache.reset_cache()
    elif jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        _remove_cut_programs(folder := cache_folder("compiled"))
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def _remove_cut_programs(folder: Path) -> None:
    """JAX writes them in place, and would warn about a cut one for ever. Each is checked once."""
    mark = folder / "checked"
    since = mark.stat().st_mtime_ns if mark.exists() else 0
    with contextlib.suppress(OSError):  # another process is at it, or another user owns the mark
        mark.touch()
        for path in folder.glob("*-cache"):
            if path.stat().st_mtime_ns >= since and not _is_whole(path.read_bytes()):
                path.unlink()


def _is_whole(program: bytes) -> bool:
    try:
        return bool(decompress_executable(program))
    except Exception:  # each of JAX's compressors has an error of its own
        return False
