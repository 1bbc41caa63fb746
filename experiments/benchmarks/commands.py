"""Every command, on a small input and on ten times that.

    python experiments/benchmarks/commands.py [--only=generate,score]

The text is FLORES-200 devtest in several scripts. Each run is a fresh process. The small input runs
with empty caches and again with full ones, and then the large one runs.
"""

import functools
import itertools
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
from absl import app, flags, logging
from processes import spawn
from sides import timed, watch_compiling

import langdims_jax as ld

FLAGS = flags.FLAGS
flags.DEFINE_string("corpus", "flores200", "FLORES-200, by name or as a folder.")
flags.DEFINE_list("only", None, "The rows to time. Default: all.")
DECODER = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENCODER, T5 = "google-bert/bert-base-multilingual-cased", "google/flan-t5-small"
LANGS = ("en", "fr", "ja", "ru", "zh", "ko")


class Inputs:
    def __init__(self, folder: Path) -> None:
        self.folder, corpus = folder, ld.read_corpus(FLAGS.corpus, LANGS, split="devtest")
        self.columns = {lang: corpus[lang] for lang in LANGS}

    def mixed(self, count: int) -> list[tuple[str, str]]:
        """(language, sentence), in each language by turns."""
        langs = zip(range(count), itertools.cycle(LANGS))
        return [(lang, self.columns[lang][n % 1012]) for n, lang in langs]

    def texts(self, count: int) -> list[str]:
        return [text for _, text in self.mixed(count)]

    def english(self, count: int) -> list[str]:
        return list(itertools.islice(itertools.cycle(self.columns["en"][::-1]), count))

    def words(self, count: int) -> str:
        return " ".join(" ".join(self.columns["en"]).split()[:count])

    def table(self, rows: list[dict]) -> Path:
        path = self.folder / "rows.jsonl"
        path.write_text("\n".join(map(json.dumps, rows)))
        return path

    def prompts(self, texts: list[str]) -> str:
        return f"--prompts={self.table([{'prompt': text} for text in texts])}"

    def generations(self, count: int) -> Path:
        rows = enumerate(self.mixed(count))
        return self.table(
            [
                {"lang": lang, "output": text, "reference": self.columns[lang][n % 1000 + 1]}
                for n, (lang, text) in rows
            ]
        )

    def matrices(self, samples: int) -> list[np.ndarray]:
        scales = np.arange(1, 769, dtype="f4") ** -0.9
        return list(np.random.default_rng(0).standard_normal((2, samples, 768), "f4") * scales)

    def arrays(self, samples: int) -> list[str]:
        for name, matrix in zip("ab", self.matrices(samples), strict=True):
            np.save(self.folder / name, matrix)
        return [str(self.folder / f"{name}.npy") for name in "ab"]


def commands(inputs: Inputs) -> dict[str, tuple[int, str, Callable[[int], list[str]]]]:
    """Each row's small size and unit, and its command line for a size."""
    corpus, decoder = f"--corpus={FLAGS.corpus}", f"--model={DECODER}"
    find, control = ["find", decoder, corpus, "--langs=fr"], inputs.folder / "control"
    generate = ["generate", decoder, f"--control={control}", "--max_new_tokens=16"]
    sweep = ["sweep", *find[1:], f"--test={FLAGS.corpus}", "--methods=paper", "--template=plain"]
    sweep += ["--layers=20,22", "--alphas=0.3", "--max_new_tokens=16", "--sentences=4"]
    vectors = [f"--model={ENCODER}", corpus, "--langs=en,fr,ja,ko"]
    typology = ["typology", *vectors, "--wals=sample", "--variance=0.5"]
    finetune = ["finetune", f"--model={T5}", "--corpus=sample", "--source=en", "--target=de"]
    finetune += ["--trim", "--max_epochs=1"]
    translate = ["translate", f"--model={T5}", "--prefix=translate English to German: "]
    find = [*find, "--layer=22", "--alpha=0.2"]
    if not control.exists():
        made = [*find, "--sentences=2", "--cost_sentences=0", f"--out={control}"]
        subprocess.run([sys.executable, "-m", "langdims_jax", *made], capture_output=True)
    return {
        "find": (5, "sentences", lambda n: [*find, f"--sentences={n}"]),
        "generate": (4, "prompts", lambda n: [*generate, inputs.prompts(inputs.english(n))]),
        "score": (500, "rows", lambda n: ["score", f"--generations={inputs.generations(n)}"]),
        "sweep": (2, "sentences", lambda n: [*sweep, f"--test_sentences={n}"]),
        "lens": (8, "words", lambda n: ["lens", decoder, f"--prompt={inputs.words(n)}"]),
        "export": (1, "control", lambda _: ["export", f"--control={control}", "--format=pytorch"]),
        "embed": (4, "sentences", lambda n: ["embed", *vectors, f"--sentences={n}"]),
        "svcca": (1000, "samples", lambda n: ["svcca", *inputs.arrays(n)]),
        "typology": (6, "sentences", lambda n: [*typology, f"--sentences={n}"]),
        "finetune": (10, "pairs", lambda n: [*finetune, f"--pairs={n}"]),
        "translate": (6, "sentences", lambda n: [*translate, inputs.prompts(inputs.english(n))]),
    }


def run_command(folder: Path, arguments: list[str]) -> dict:
    from langdims_jax.cli.main import run

    compiling = [] if arguments[0] in ("score", "export") else watch_compiling()
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        out = [] if arguments[0] in ("score", "svcca") else [f"--out={scratch}/out"]
        assert run([*arguments, *out]) == 0
    return {"compile_seconds": sum(compiling)}


def time_commands(inputs: Inputs) -> None:
    print("| Command | Input | Empty / full caches | Ten times | Compiling | GB |")
    for name, (size, unit, arguments) in commands(inputs).items():
        if FLAGS.only and name not in FLAGS.only:
            continue
        with tempfile.TemporaryDirectory() as cache:
            job = "commands.run_command", inputs.folder, cache
            cold, warm, large = (spawn(*job, arguments=arguments(n * size)) for n in (1, 1, 10))
        print(
            f"| `{name}` | {size:,} {unit} | {cold['process']:.1f} / {warm['process']:.1f} | "
            f"{large['process']:.1f} | {cold['compile_seconds']:.1f} | "
            f"{large['peak_bytes'] / 1e9:.1f} |",
            flush=True,
        )


def time_help() -> None:
    for arguments in (["--help"], ["sweep", "--help"], ["finetune", "--wrong"], ["generate"]):
        command = [sys.executable, "-m", "langdims_jax", *arguments]
        _, seconds = timed(functools.partial(subprocess.run, command, capture_output=True), 3)
        print(f"{' '.join(arguments)}: {max(seconds):.2f} s at most", flush=True)


def main(_: list[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    with tempfile.TemporaryDirectory() as scratch:
        inputs = Inputs(Path(scratch))
        if not FLAGS.only or "help" in FLAGS.only:
            time_help()
        time_commands(inputs)


if __name__ == "__main__":
    app.run(main)
