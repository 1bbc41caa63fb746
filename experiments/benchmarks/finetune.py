"""Training beside transformers' Seq2SeqTrainer, and `translate` beside `generate` or CTranslate2.

    python experiments/benchmarks/finetune.py

Training is at mT5's shape with random weights, and XLM-R's vocabulary stands in for mT5's so that
sentences have their real lengths. Every run is a fresh process.
"""

import itertools
import tempfile
from pathlib import Path

import workload
from absl import app, flags, logging
from processes import show, spawn

FLAGS = flags.FLAGS
flags.DEFINE_enum("shape", "small", workload.T5_SHAPES, "The shape of mT5.")
flags.DEFINE_bool("synthetic", False, "Made-up words and pairs, which need no network.")
flags.DEFINE_string("tokenizer", "FacebookAI/xlm-roberta-base", "A Hub id or a folder.")
flags.DEFINE_string("corpus", "alt", "The training pairs.")
flags.DEFINE_list("langs", "ja,en", "Their languages; the second is also what is translated.")
flags.DEFINE_string("dtype", "bfloat16", "The precision of both sides.")
flags.DEFINE_integer("steps", 8, "Timed steps, after one to warm up.")
flags.DEFINE_string("model", "google/flan-t5-small", "The model that translates.")
flags.DEFINE_string("prefix", "translate English to German: ", "Its task.")
flags.DEFINE_integer("texts", 256, "How many sentences it translates.")
flags.DEFINE_list("beams", "1,4", "The searches to time.")
flags.DEFINE_list("peers", "transformers", "What else translates; also ctranslate2.")
flags.DEFINE_list("peer_rows", "64,128", "A peer runs at each; the best counts.")
flags.DEFINE_list("parts", "train,trim,peer,translate", "Which measurements to make.")
_TRANSLATORS = {
    "transformers": "finetune_sides.generate",
    "ctranslate2": "finetune_sides.ctranslate",
}


def compare_training(folder: Path) -> None:
    job = {name: FLAGS[name].value for name in ("corpus", "langs", "dtype", "steps")}
    sides = {
        "peer": ("Seq2SeqTrainer", "finetune_sides.trainer", {}),
        "train": ("langdims", "finetune_sides.train", {"trim": False}),
        "trim": ("langdims, trimmed", "finetune_sides.train", {"trim": True}),
    }
    print(f"mT5-{FLAGS.shape}, {FLAGS.steps} steps of 16 pairs, {FLAGS.dtype}")
    rates = {}
    for part, (label, function, options) in sides.items():
        if part in FLAGS.parts:
            run = show(label, spawn(function, folder, "", **job, **options))
            rates[part] = 16 * FLAGS.steps / run["seconds"][0]
            ratio = f", {rates[part] / rates['peer']:.2f}x" if "peer" in rates else ""
            print(f"    {rates[part]:.2f} pairs a second{ratio}", flush=True)


def compare_translation(folder: Path, beams: int) -> None:
    job = {
        name: FLAGS[name].value for name in ("model", "prefix", "corpus", "langs", "texts", "dtype")
    }
    print(f"{FLAGS.texts} sentences, {beams} beams, {FLAGS.dtype}")
    with tempfile.TemporaryDirectory() as cache:
        for label in ("langdims, empty caches", "langdims"):
            ours = show(label, spawn("finetune_sides.translate", folder, cache, **job, beams=beams))
    if "ctranslate2" in FLAGS.peers:
        spawn("finetune_sides.convert", folder, "", model=FLAGS.model)
    for name, rows in itertools.product(FLAGS.peers, map(int, FLAGS.peer_rows)):
        peer = spawn(_TRANSLATORS[name], folder, "", **job, beams=beams, size=rows // beams)
        show(f"{name}, batch {rows // beams}", peer)
        same = sum(map(str.__eq__, ours["outputs"], peer["outputs"], strict=True))
        print(
            f"    whole process {peer['process'] / ours['process']:.2f}x; {same} outputs identical"
        )


def main(_: list[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        trains = {"train", "trim", "peer"}.intersection(FLAGS.parts)
        if FLAGS.synthetic:
            FLAGS.tokenizer, FLAGS.prefix = None, ""
            FLAGS.model, FLAGS.corpus = f"{folder}/model", f"{folder}/pairs.tsv"
        if trains or FLAGS.synthetic:
            sizes = {"shape": FLAGS.shape, "tokenizer": FLAGS.tokenizer}
            spawn("finetune_sides.make_model", Path(folder), "", **sizes)
        if trains:
            compare_training(Path(folder))
        for beams in FLAGS.beams if "translate" in FLAGS.parts else ():
            compare_translation(Path(folder), int(beams))


if __name__ == "__main__":
    app.run(main)
