"""Keeps freed memory for the next step. This module imports no JAX, as it must act before it."""

import ctypes
import platform

_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8  # glibc's names for these settings


def reuse_freed_memory() -> None:
    """On a CPU, XLA asks glibc for a step's scratch memory anew, and faulting its pages in takes a
    quarter of a training step. This holds for the whole process, so only a command may call it."""
    if platform.libc_ver()[0] == "glibc":
        for setting, value in ((_ARENA_MAX, 1), (_MMAP_MAX, 0), (_TRIM_THRESHOLD, 2**31 - 1)):
            ctypes.CDLL(None).mallopt(setting, value)
