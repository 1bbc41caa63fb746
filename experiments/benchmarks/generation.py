"""Steered generation, langdims beside a peer: the same weights, precision, prompts and edit.

    python experiments/benchmarks/generation.py                      # SmolLM2-360M on FLORES
    python experiments/benchmarks/generation.py --shape=llama-2-7b   # random weights, no network
    python experiments/benchmarks/generation.py --llama_server=PATH  # llama.cpp, not transformers

Every run is a fresh process. "process" is its whole time, with imports and loading.
"""

import tempfile
from pathlib import Path

import workload
from absl import app, flags, logging
from processes import show, spawn

FLAGS = flags.FLAGS
flags.DEFINE_string("model", "HuggingFaceTB/SmolLM2-360M-Instruct", "A Hub id or a folder.")
flags.DEFINE_string("corpus", "flores200", "FLORES-200, by name or as a folder.")
flags.DEFINE_string("texts", None, "A file of English sentences, in place of FLORES devtest.")
flags.DEFINE_list("tokens", None, "With --texts, the shortest and the longest prompt to join.")
flags.DEFINE_integer("layer", 23, "The layer to edit in --model.")
flags.DEFINE_float("alpha", 0.3, "The alpha for --model; beside llama.cpp, DiffMean's is 1.")
flags.DEFINE_string("llama_server", None, "llama.cpp's server program, to be the peer.")
flags.DEFINE_enum("shape", None, workload.SHAPES, "Random weights of this shape, not --model.")
flags.DEFINE_string("dtype", "bfloat16", "The precision of both sides.")
flags.DEFINE_integer("prompts", 256, "How many prompts.")
flags.DEFINE_list("peer_batch_sizes", "16,64,256", "The peer runs at each.")
flags.DEFINE_list("continuous_rows", "", "With --shape, transformers batches continuously at each.")
flags.DEFINE_list("parts", "batch,single,cost", "Which to measure; also bandwidth and memory.")
flags.DEFINE_list("steps", "1x128,64x128,256x128,1x4096,16x4096", "Rows and keys, for bandwidth.")
flags.DEFINE_float("bandwidth", 3350, "The memory's GB/s; the default is an H100 SXM's.")
flags.DEFINE_integer("repeats", 1, "Jobs a process; later ones show the speed after warm-up.")
flags.DEFINE_string("folder", None, "Keep the workload here, and reuse it.")


def compare(folder: Path, count: int, batch_sizes: list[str], continuous_rows: list[str]) -> None:
    print(f"{count} prompts, {FLAGS.dtype}")
    job = {"count": count, "dtype": FLAGS.dtype, "repeats": FLAGS.repeats}
    peers = [
        ("transformers", "sides.transformers", {}, batch_sizes),
        ("continuous batching", "sides.continuous", {}, continuous_rows),
    ]
    with tempfile.TemporaryDirectory() as cache:
        if FLAGS.llama_server:
            peers = [("llama.cpp", "llama_cpp.serve", {"binary": FLAGS.llama_server}, batch_sizes)]
            if not (folder / f"{FLAGS.dtype}.gguf").exists():
                spawn("llama_cpp.convert", folder, cache, dtype=FLAGS.dtype)
        once = job | {"repeats": 1}
        cold = show("langdims, empty caches", spawn("sides.langdims", folder, cache, **once))
        ours = show("langdims", spawn("sides.langdims", folder, cache, **job))
        for name, side, more, sizes in peers:
            for size in map(int, sizes):
                peer = spawn(side, folder, cache, **job, **more, batch_size=size)
                show(f"{name}, batch {size}", peer)
                same = sum(a == b for a, b in zip(ours["outputs"], peer["outputs"], strict=True))
                print(
                    f"    whole process {peer['process'] / ours['process']:.2f}x "
                    f"({peer['process'] / cold['process']:.2f}x with empty caches), last job "
                    f"{peer['seconds'][-1] / ours['seconds'][-1]:.2f}x; {same} outputs identical",
                    flush=True,
                )


def main(_: list[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(FLAGS.folder or scratch)
        folder.mkdir(exist_ok=True)
        if not (folder / "workload.json").exists():
            names = (
                ["shape"]
                if FLAGS.shape
                else ["model", "corpus", "layer", "alpha", "texts", "tokens"]
            )
            maker = "workload.synthetic" if FLAGS.shape else "workload.real"
            arguments = {name: FLAGS[name].value for name in names}
            if FLAGS.llama_server:
                arguments |= {"method": "diffmean", "alpha": 1}
            work = spawn(maker, folder, scratch, count=FLAGS.prompts, **arguments)
            workload.save(folder, work)
        job = {"folder": folder, "cache": scratch, "dtype": FLAGS.dtype}
        if "batch" in FLAGS.parts:
            compare(folder, FLAGS.prompts, FLAGS.peer_batch_sizes, FLAGS.continuous_rows)
        if "single" in FLAGS.parts:
            compare(folder, 1, ["1"], [])
        if "cost" in FLAGS.parts:
            count = min(FLAGS.prompts, 1024 if FLAGS.shape else 16)
            medians = spawn("step_costs.steering", **job, count=count, repeats=3)["ways"]
            unsteered = medians.pop("unsteered")
            for key, seconds in medians.items():
                print(f"{key}: {seconds / unsteered - 1:+.1%} of {unsteered:.3f} s", flush=True)
        if "bandwidth" in FLAGS.parts:
            cases = [list(map(int, each.split("x"))) for each in FLAGS.steps]
            for rows, keys, seconds, size in spawn("step_costs.decoding", **job, cases=cases)[
                "steps"
            ]:
                share = size / seconds / FLAGS.bandwidth / 1e9
                print(f"{rows} rows of {keys} keys: {1e3 * seconds:.2f} ms, {share:.1%} of peak")
        for limit in (64, 2000) if "memory" in FLAGS.parts else ():
            run = spawn("sides.langdims", **job, count=FLAGS.prompts, repeats=1, limit=limit)
            show(f"at most {limit} tokens", run)


if __name__ == "__main__":
    app.run(main)
