"""A SIMULATION of a Table 1 sweep on a pod: no accelerator runs.

    python experiments/benchmarks/pod.py

The scheduler, the scorer and the journals are the real ones, in real processes on this machine. A
model's step is a wait of the length that Llama-2-7B would need by arithmetic, and its outputs are
the test's references. The host's cost of dispatching a real step is left out.

With --parts=marginal, a real tiny model runs instead, and the figure is what each further output
costs in CPU time, over all processes.
"""

import concurrent.futures
import socket
import tempfile
from pathlib import Path

import numpy as np
from absl import app, flags, logging
from processes import spawn

FLAGS = flags.FLAGS
flags.DEFINE_string("corpus", "flores200", "FLORES-200, by name or as a folder.")
flags.DEFINE_list("pods", "1x2,2x2,4x2,8x2", "Processes, and the copies in each.")
flags.DEFINE_list("slowdowns", "1,3", "How many times as long the last copy's steps take.")
flags.DEFINE_enum("device", "v5e", ["v5e", "h100"], "A copy is two v5e chips, or one H100.")
flags.DEFINE_integer("sentences", 300, "Test sentences a language; each gives 14 outputs.")
flags.DEFINE_bool("select", False, "Tune each method first, in rounds.")
flags.DEFINE_string("folder", None, "Keep the models and their measurements here, and reuse them.")
flags.DEFINE_list("parts", "simulation,marginal", "Which to run.")


def on_hosts(function: str, folder: Path, processes: int, **job: object) -> list[dict]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    with (
        tempfile.TemporaryDirectory(dir=folder) as out,
        concurrent.futures.ThreadPoolExecutor(processes) as pool,
    ):
        job |= {"corpus": FLAGS.corpus, "out": out}

        def host(number: int) -> dict:
            return spawn(function, folder, str(folder), host=[address, processes, number], **job)

        return list(pool.map(host, range(processes)))


def simulate(folder: Path, processes: int, copies: int, slowdown: float) -> None:
    job = {name: FLAGS[name].value for name in ("device", "sentences", "select")}
    hosts = on_hosts(
        "pod_hosts.simulate", folder, processes, copies=copies, slowdown=slowdown, **job
    )
    total = {
        key: sum(x[key] for x in hosts) for key in ("busy", "outputs", "cpu", "bytes", "calls")
    }
    seconds = max(x["end"] for x in hosts) - min(x["start"] for x in hosts)
    outputs = total["outputs"]
    print(
        f"{processes} processes of {copies} copies, one copy {slowdown:g}x as slow: "
        f"{total['busy'] / seconds / processes / copies:.1%} busy, {outputs} outputs in "
        f"{seconds:.1f} s. An output takes {1e3 * total['cpu'] / outputs:.2f} ms of CPU, "
        f"{total['bytes'] / outputs:.1f} bytes and {total['calls'] / outputs:.3f} calls of "
        f"{1e3 * hosts[-1]['call_seconds']:.2f} ms. Then the leader needs "
        f"{1e3 * hosts[0]['finishing'] / outputs:.3f} ms an output to merge and tabulate.",
        flush=True,
    )


def compare_marginal_costs(folder: Path) -> None:
    costs = []
    for processes in (1, 2):
        hosts = on_hosts("pod_hosts.really_sweep", folder, processes)
        runs = np.sum([each["seconds_by_run"] for each in hosts], axis=0).reshape(-1, 2)
        smaller, larger = runs.min(0)  # of runs that compiled nothing
        costs.append((larger - smaller) / hosts[0]["outputs"])
        print(f"CPU seconds of each smaller and larger sweep: {runs.round(1).tolist()}")
        print(f"{processes} processes: {1e3 * costs[-1]:.2f} ms for each further output")
    print(f"Two cost {costs[1] / costs[0]:.2f} times what one does.")


def main(_: list[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    with tempfile.TemporaryDirectory() as scratch:
        if not ((folder := Path(FLAGS.folder or scratch)) / "first").exists():
            spawn("pod_hosts.prepare", folder, scratch, corpus=FLAGS.corpus)
        for pod in FLAGS.pods if "simulation" in FLAGS.parts else ():
            for slowdown in FLAGS.slowdowns:
                simulate(folder, *map(int, pod.split("x")), float(slowdown))
        if "marginal" in FLAGS.parts:
            compare_marginal_costs(folder)


if __name__ == "__main__":
    app.run(main)
