"""A layer × alpha sweep, beside transformers with hooks: batched, and as the paper's authors do.

    python experiments/benchmarks/sweep.py                      # SmolLM2-360M on FLORES
    python experiments/benchmarks/sweep.py --shape=llama-2-7b   # random weights, no network

Both sides are handed the dimensions, and generate. The whole `langdims sweep` command is timed too;
it also finds the dimensions, scores the outputs and writes the report.
"""

import itertools
import tempfile
from pathlib import Path

import workload
from absl import app, flags, logging
from processes import show, spawn

from langdims_jax.store.cache import cache_folder

FLAGS = flags.FLAGS
flags.DEFINE_string("model", "HuggingFaceTB/SmolLM2-360M-Instruct", "A Hub id or a folder.")
flags.DEFINE_string("corpus", "flores200", "FLORES-200, by name or as a folder.")
flags.DEFINE_string("texts", None, "A file of English sentences, in place of FLORES devtest.")
flags.DEFINE_string("template", "paper", "The prompt.")
flags.DEFINE_enum("shape", None, workload.SHAPES, "Random weights of this shape, not --model.")
flags.DEFINE_string("dtype", "float32", "The precision of all sides.")
flags.DEFINE_list("layers", "19,21,23,25", "The grid's layers.")
flags.DEFINE_list("alphas", "0.2,0.3,0.4", "The grid's alphas.")
flags.DEFINE_integer("prompts", 48, "How many prompts.")
flags.DEFINE_list("peer_batch_sizes", "24,48", "transformers runs at each; the best counts.")
flags.DEFINE_list("peer_orders", "mixed", "mixed, or by_setting: a batch has one setting.")
flags.DEFINE_integer("sample", 8, "How many generations of the authors' way are timed.")
flags.DEFINE_list("parts", "cold,speed,command,memory", "Which measurements to make.")
flags.DEFINE_string("folder", None, "Reuse the workload that generation.py has kept here.")
flags.DEFINE_integer("repeats", 1, "With --shape, jobs a process; later ones are warmed up.")


def grid_flags(alphas: list[str]) -> list[str]:
    shared = [f"--{name}={FLAGS[name].value}" for name in ("corpus", "template", "dtype")]
    return [*shared, f"--layers={','.join(FLAGS.layers)}", f"--alphas={','.join(alphas)}"]


def compare(folder: Path, cache: str) -> None:
    settings = sorted(itertools.product(map(int, FLAGS.layers), map(float, FLAGS.alphas)))
    job = {
        "count": FLAGS.prompts,
        "dtype": FLAGS.dtype,
        "repeats": FLAGS.repeats,
        "settings": settings,
    }
    print(f"{len(settings)} settings × {FLAGS.prompts} prompts, {FLAGS.dtype}")

    if "cold" in FLAGS.parts:
        show("langdims, empty caches", spawn("sides.langdims", folder, cache, **job))
    ours = show("langdims", spawn("sides.langdims", folder, cache, **job))
    if "command" in FLAGS.parts and not FLAGS.shape:
        arguments = {"count": FLAGS.prompts, "flags": grid_flags(FLAGS.alphas)}
        command = show(
            "the whole sweep command", spawn("sides.sweep_command", folder, cache, **arguments)
        )
        same = sum(map(str.__eq__, command["outputs"], ours["outputs"], strict=True))
        print(f"  {same} outputs identical")
    peers = [
        show(
            f"transformers, {order}, batch {size}",
            spawn(
                "sides.transformers",
                folder,
                cache,
                **job,
                batch_size=int(size),
                by_setting=order == "by_setting",
            ),
        )
        for order, size in itertools.product(FLAGS.peer_orders, FLAGS.peer_batch_sizes)
    ]
    peer = min(peers, key=lambda run: run["process"])
    same = sum(a == b for a, b in zip(ours["outputs"], peer["outputs"], strict=True))
    print(
        f"  whole process {peer['process'] / ours['process']:.2f}x, "
        f"last job {min(run['seconds'][-1] for run in peers) / ours['seconds'][-1]:.2f}x; "
        f"{same} outputs identical"
    )
    endings = [("128 tokens", True), ("to an end token", False)][: 2 - bool(FLAGS.shape)]
    for label, to_limit in endings if FLAGS.sample else ():
        way = {"batch_size": 1, "sample": FLAGS.sample, "to_limit": to_limit}
        run = show(
            f"{FLAGS.sample} singly, {label}",
            spawn("sides.transformers", folder, cache, **job, **way),
        )
        total = run["seconds"][-1] / FLAGS.sample * len(ours["outputs"])
        print(
            f"  about {total:.0f} s for all: {total / ours['process']:.1f}x the whole process, "
            f"{total / ours['seconds'][-1]:.1f}x the last job",
            flush=True,
        )


def compare_memory(folder: Path, cache: str) -> None:
    """Outputs are short, since only the size of the grid is in question."""
    for count in (32, 32, 256):  # the first run may compile
        alphas = [str((n + 1) / count) for n in range(count)]
        arguments = {"count": 1, "flags": [*grid_flags(alphas), "--max_new_tokens=2"]}
        run = spawn("sides.sweep_command", folder, cache, **arguments)
        show(f"{count * len(FLAGS.layers)} settings", run)


def main(_: list[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryDirectory() as cache:
        folder, names = (
            Path(FLAGS.folder or scratch),
            ["shape"] if FLAGS.shape else ["model", "corpus", "template", "texts"],
        )
        cache = cache if "cold" in FLAGS.parts else str(cache_folder(""))
        arguments = {name: FLAGS[name].value for name in names}
        arguments |= {} if FLAGS.shape else {"layer": 1, "alpha": 1}
        maker = "workload.synthetic" if FLAGS.shape else "workload.real"
        if not (folder / "workload.json").exists():
            workload.save(folder, spawn(maker, folder, cache, count=FLAGS.prompts, **arguments))
        if "speed" in FLAGS.parts:
            compare(folder, cache)
        if "memory" in FLAGS.parts and not FLAGS.shape:
            compare_memory(folder, cache)


if __name__ == "__main__":
    app.run(main)
