"""One process of a local job: python -m tests.scale.host COMMANDS_AS_JSON [FUNCTION CALLS].

With a function of the package, the process kills itself when that has run so many times.
"""

import functools
import itertools
import json
import os
import pkgutil
import signal
import sys

import jax
from jax._src.lib import _jax

from langdims_jax.cli.main import run
from langdims_jax.runtime.states import embedding
from langdims_jax.store import buckets
from tests import few_shapes  # noqa: F401


def die_after(function, calls):
    owner, _, name = function.rpartition(".")
    owner, count = pkgutil.resolve_name(f"langdims_jax.{owner}"), itertools.count(1)
    original = getattr(owner, name)

    def counted(*arguments):
        result = original(*arguments)
        if next(count) == int(calls):
            os.kill(os.getpid(), signal.SIGKILL)
        return result

    setattr(owner, name, counted)


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    devices = 1 if "--processes=4" in sys.argv[1] else 2
    jax.config.update("jax_num_cpu_devices", devices)
    if devices == 1:
        embedding.BATCH = 16  # so that hosts share a language
    # By default the collectives listen at the address of this machine's name.
    _jax.make_gloo_tcp_collectives = functools.partial(
        _jax.make_gloo_tcp_collectives, hostname="127.0.0.1"
    )
    buckets._UPLOAD_SECONDS = 0.05
    if sys.argv[2:]:
        die_after(*sys.argv[2:])
    sys.exit(max(map(run, json.loads(sys.argv[1]))))
