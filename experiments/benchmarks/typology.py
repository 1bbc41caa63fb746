"""Sentence vectors beside transformers, and the SVCCA stage beside NumPy or PyTorch.

    python experiments/benchmarks/typology.py               # mBERT on FLORES-101
    python experiments/benchmarks/typology.py --synthetic   # random weights and text, no network

Every run is a fresh process. "process" is its whole time, with imports and loading. SVCCA runs on
the vectors of a finished `--study`, or else on random ones with like ranks and groups.
"""

import tempfile
from pathlib import Path

import numpy as np
from absl import app, flags, logging
from processes import show, spawn

FLAGS = flags.FLAGS
flags.DEFINE_string("model", "google-bert/bert-base-multilingual-cased", "A Hub id or a folder.")
flags.DEFINE_string("corpus", "flores101", "A corpus, by name or as a folder.")
flags.DEFINE_list("langs", "eng,fin,hin,jpn", "The languages to embed.")
flags.DEFINE_bool("synthetic", False, "Made-up languages, and a random model of mBERT's shape.")
flags.DEFINE_integer("languages", 69, "How many, with --synthetic.")
flags.DEFINE_integer("encoder_layers", 12, "How many, with --synthetic.")
flags.DEFINE_integer("sentences", 1012, "Sentences a language.")
flags.DEFINE_string("dtype", "bfloat16", "The precision of both models.")
flags.DEFINE_list("peer_batch_sizes", "16,64", "transformers runs at each; the best counts.")
flags.DEFINE_string("study", None, "The output of `langdims typology`.")
flags.DEFINE_string("embeddings", None, "Its vectors, if they are not inside it.")
flags.DEFINE_list("svcca_peers", "numpy,numpy_threads", "Also torch_svd and torch_eigh.")
flags.DEFINE_list("parts", "cold,embed,svcca,scaling", "Which to measure.")
flags.DEFINE_integer("repeats", 1, "Jobs a process; later ones show the speed after warm-up.")


def race(ours: str, peers: dict[str, tuple[str, dict]], folder: Path, job: dict) -> None:
    with tempfile.TemporaryDirectory() as cache:
        if "cold" in FLAGS.parts:
            show("langdims, empty caches", spawn(ours, folder, cache, **job))
        run = show("langdims", spawn(ours, folder, cache, **job))
        for label, (function, options) in peers.items():
            peer = show(label, spawn(function, folder, cache, **job, **options))
            gap = abs(np.array(run["outputs"]) - peer["outputs"]).max()
            print(
                f"    whole process {peer['process'] / run['process']:.2f}x, last job "
                f"{peer['seconds'][-1] / run['seconds'][-1]:.2f}x, largest difference {gap:.1e}",
                flush=True,
            )


def compare_embedding(folder: Path) -> None:
    job = {name: FLAGS[name].value for name in ("model", "corpus", "langs")}
    if FLAGS.synthetic:
        sizes = {name: FLAGS[name].value for name in ("sentences", "languages", "encoder_layers")}
        made = spawn("typology_workload.model_and_corpus", folder, "", **sizes)
        job = {name: made[name] for name in job}
    job |= {name: FLAGS[name].value for name in ("sentences", "dtype", "repeats")}
    print(f"embed: {len(job['langs'])} languages × {FLAGS.sentences} sentences, {FLAGS.dtype}")
    peers = {
        f"transformers, batch {size}": ("typology_sides.transformers", {"batch_size": int(size)})
        for size in FLAGS.peer_batch_sizes
    }
    race("typology_sides.embed", peers, folder, job)


def compare_svcca(folder: Path) -> None:
    stored = {"study": FLAGS.study, "embeddings": FLAGS.embeddings}
    made = spawn("typology_workload.vectors", folder, "", sentences=FLAGS.sentences, **stored)
    print(f"SVCCA: {made['matrices']} means of {made['shape']}, {made['pairs']} pairs")
    peers = {name: ("typology_sides.svcca_peer", {"kind": name}) for name in FLAGS.svcca_peers}
    race("typology_sides.svcca", peers, folder, {"repeats": FLAGS.repeats})


def scale_svcca(folder: Path) -> None:
    print("SVCCA on random vectors")
    for sentences in (FLAGS.sentences, 10 * FLAGS.sentences):
        spawn("typology_workload.vectors", folder, "", sentences=sentences)
        show(f"{sentences} sentences", spawn("typology_sides.svcca", folder, "", repeats=1))


def main(_: list[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    parts = {"embed": compare_embedding, "svcca": compare_svcca, "scaling": scale_svcca}
    with tempfile.TemporaryDirectory() as folder:
        for name, part in parts.items():
            if name in FLAGS.parts:
                part(Path(folder))


if __name__ == "__main__":
    app.run(main)
