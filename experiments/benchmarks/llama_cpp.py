"""llama.cpp's side of the generation benchmark: llama-server on loopback, with continuous batching.

It can only add to states, so both sides run a DiffMean control. Build it for the CPU at hand
(`-DGGML_NATIVE=ON`): packaged builds may use no vector instructions.
"""

import concurrent.futures
import contextlib
import http.client
import json
import socket
import subprocess
import time
from pathlib import Path

import psutil
import workload
from sides import timed

_SLOT_TOKENS = 256
# The penalty can demote no more tokens than a slot holds, so cutting to that many first is exact.
_GREEDY = {"samplers": ["top_k", "penalties", "temperature"], "top_k": _SLOT_TOKENS}


def convert(folder: Path, dtype: str) -> dict:
    from to_gguf import write_gguf

    import langdims_jax as ld

    write_gguf(workload.load(folder, 1).model, folder / f"{dtype}.gguf", dtype)
    ld.export_control(ld.load_control(folder / "control.safetensors"), folder / "fr.gguf", "gguf")
    return {}


def serve(folder: Path, count: int, dtype: str, repeats: int, batch_size: int, binary: str) -> dict:
    prompts = workload.load(folder, count).prompts
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = {
        "model": folder / f"{dtype}.gguf",
        "control-vector": folder / "fr.gguf",
        "host": "127.0.0.1",
        "port": port,
        "parallel": batch_size,
        "ctx-size": batch_size * _SLOT_TOKENS,
        "threads": psutil.cpu_count(),
        "threads-http": batch_size + 1,
        "cache-ram": 0,
        "fit": "off",
    }
    command = [binary, *(str(x) for name, value in options.items() for x in (f"--{name}", value))]

    def ask(method: str, path: str, body: dict | None = None) -> dict:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            connection.request(method, path, body and json.dumps(body))
            return json.load(connection.getresponse())

    def complete(prompt: str) -> dict:
        limits = {"n_predict": workload.MAX_NEW_TOKENS, "stop": ["\n"], "temperature": 0}
        penalty = {"repeat_penalty": workload.REPETITION_PENALTY, "repeat_last_n": _SLOT_TOKENS}
        return ask("POST", "/completion", {"prompt": prompt, **_GREEDY, **limits, **penalty})

    def is_ready() -> bool:
        with contextlib.suppress(ConnectionError):
            return ask("GET", "/health").get("status") == "ok"
        return False

    with subprocess.Popen([*command, "--log-disable"], stdout=subprocess.DEVNULL) as server:
        try:
            while not is_ready():
                assert server.poll() is None, f"{command} failed"
                time.sleep(0.02)
            with concurrent.futures.ThreadPoolExecutor(batch_size) as pool:
                replies, seconds = timed(lambda: list(pool.map(complete, prompts)), repeats)
            peak = psutil.Process(server.pid).memory_info().rss
        finally:
            server.kill()
    return {
        "seconds": seconds,
        "outputs": [reply["content"] for reply in replies],
        "tokens": sum(reply["tokens_predicted"] - 1 for reply in replies),
        "device_peak_bytes": peak,
    }
