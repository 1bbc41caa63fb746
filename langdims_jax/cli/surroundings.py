"""What any command may run in: several hosts, buckets, and the profiler."""

import _thread
import contextlib
import logging
import signal
import sys
import threading
from collections.abc import Callable, Iterator

from absl import flags

from langdims_jax.cli import options
from langdims_jax.store import buckets

_OUTPUTS = ("out", "warmup_out", "embeddings")
_INPUTS = (  # noqa: SIM905
    "model other_model control corpus prompts generations references test validation wals "
    "lid_model test_corpus warmup_corpus lexicon monolingual compare vector answers judge"
).split()


def local_input(place: str) -> str:
    return buckets.fetch(place) if buckets.is_url(place) else place


@contextlib.contextmanager
def entered(values: flags.FlagValues) -> Iterator[bool]:
    """Puts local paths into `values`. Yields whether this process is the one that speaks."""
    given = values.flag_values_dict()
    address = [given.get(name) for name in ("coordinator", "processes", "process")]
    is_distributed, speaks = given.get("distributed") or any(x is not None for x in address), True
    if is_distributed:
        from langdims_jax.hardware import hosts

        hosts.connect_hosts(*address)
        if not (speaks := hosts.is_leader()):
            logging.getLogger("langdims_jax").setLevel(logging.ERROR)

    with _keeping_interrupts(), contextlib.ExitStack() as stack:

        def local_output(place: str) -> str:
            if given.get("dry_run") or not (is_distributed or buckets.is_url(place)):
                return place
            from langdims_jax.hardware.shared_output import shared_output

            return stack.enter_context(shared_output(place))

        for name in ("model",) if given.get("dry_run") else _INPUTS:
            _replace(values, name, local_input)
        for name in _OUTPUTS:
            _replace(values, name, local_output)
        if given.get("profile"):
            import jax

            stack.enter_context(jax.profiler.trace(options.as_path(values.profile)))
        yield speaks


@contextlib.contextmanager
def _keeping_interrupts() -> Iterator[None]:
    """Python drops what a finaliser or a garbage-collection callback raises, and JAX has one."""
    usual = sys.unraisablehook

    def hook(lost: sys.UnraisableHookArgs) -> None:
        if issubclass(lost.exc_type, KeyboardInterrupt):
            # A moment later, or it would be lost in this hook.
            number = signal.SIGINT if lost.exc_type is KeyboardInterrupt else signal.SIGTERM
            threading.Timer(0.01, _thread.interrupt_main, [number]).start()
        else:
            usual(lost)

    sys.unraisablehook = hook
    try:
        yield
    finally:
        sys.unraisablehook = usual


def _replace(values: flags.FlagValues, name: str, local: Callable[[str], str]) -> None:
    # `demo` has a switch with the name of one of `finetune`'s inputs.
    if name in values and not values[name].boolean and (given := values[name].value):
        values[name].value = local(given) if isinstance(given, str) else list(map(local, given))
