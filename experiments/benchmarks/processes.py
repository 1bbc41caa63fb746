"""Runs a function of a neighbouring module in a fresh process, and measures that process."""

import importlib
import json
import os
import resource
import subprocess
import sys
import time
from pathlib import Path
from typing import Any


def spawn(function: str, folder: Path, cache: str, **arguments: Any) -> dict:
    call = json.dumps([function, str(folder), arguments])
    environment = os.environ | {"LANGDIMS_CACHE": cache}
    if "workload." in function:  # it may download, and holds PyTorch and JAX at once
        environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    start = time.perf_counter()
    output = subprocess.check_output([sys.executable, __file__, call], env=environment)
    result = json.loads(output.splitlines()[-1])
    return result | {"process": time.perf_counter() - start - sum(result.get("seconds", ())[1:])}


def _answer(call: str) -> None:
    function, folder, arguments = json.loads(call)
    module, name = function.split(".")
    result = getattr(importlib.import_module(module), name)(Path(folder), **arguments)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(json.dumps(result | {"peak_bytes": result.get("device_peak_bytes") or peak}))


def show(label: str, run: dict) -> dict:
    jobs = " / ".join(f"{seconds:.2f}" for seconds in run["seconds"])
    compiling = f", compile {run['compile_seconds']:.1f} s" if "compile_seconds" in run else ""
    tokens = f"{run['tokens']} tokens, " if "tokens" in run else ""
    print(
        f"  {label:<34} process {run['process']:6.1f} s, job {jobs} s{compiling}, "
        f"{tokens}peak {run['peak_bytes'] / 1e9:.2f} GB",
        flush=True,
    )
    return run


if __name__ == "__main__":
    _answer(sys.argv[1])
