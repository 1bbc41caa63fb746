"""Every command and the functions that do work, on a tiny input, a usual one and ten times that.

    python experiments/benchmarks/commands.py [--only=generate,score]

The text is FLORES-200 devtest in several scripts. A command is a fresh process, first with empty
caches and then with full ones; the largest size runs once. A function is timed on its second call.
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
from sides import timed

import langdims_jax as ld

FLAGS = flags.FLAGS
flags.DEFINE_string("corpus", "flores200", "FLORES-200, by name or as a folder.")
flags.DEFINE_list("only", None, "The rows to time; also help and functions. Default: all.")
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


def commands(inputs: Inputs) -> dict[str, tuple[str, tuple[int, ...], Callable[[int], list[str]]]]:
    """Each row's unit, its sizes, and its command line for a size."""
    corpus, decoder = f"--corpus={FLAGS.corpus}", f"--model={DECODER}"
    find, control = ["find", decoder, corpus, "--langs=ja"], inputs.folder / "control"
    generate = ["generate", decoder, f"--control={control}", "--max_new_tokens=32"]
    sweep = ["sweep", *find[1:], f"--test={FLAGS.corpus}", "--methods=paper", "--template=plain"]
    sweep += ["--layers=20,22", "--alphas=0.2,0.3", "--max_new_tokens=32"]
    vectors = [f"--model={ENCODER}", corpus, "--langs=en,fr,ja,ko"]
    typology = ["typology", *vectors, "--wals=sample", "--variance=0.6"]
    finetune = ["finetune", f"--model={T5}", corpus, "--source=en", "--target=de", "--trim"]
    translate = ["translate", f"--model={T5}", "--prefix=translate English to German: "]
    find_paper = [*find, "--layer=22", "--alpha=0.2"]
    find_distilled = [*find, "--method=distilled", "--alpha=1"]
    if not control.exists():
        subprocess.run([sys.executable, "-m", "langdims_jax", *find_paper, f"--out={control}"])
    return {
        "find": ("sentences", (5, 50, 500), lambda n: [*find_paper, f"--sentences={n}"]),
        "distil": ("sentences", (8, 25, 250), lambda n: [*find_distilled, f"--sentences={n}"]),
        "generate": (
            "prompts",
            (1, 32, 320),
            lambda n: [*generate, inputs.prompts([text for _, text in inputs.mixed(n)])],
        ),
        "long": ("words", (5, 500, 5000), lambda n: [*generate, inputs.prompts([inputs.words(n)])]),
        "score": (
            "rows",
            (10, 1000, 10000),
            lambda n: ["score", f"--generations={inputs.generations(n)}"],
        ),
        "sweep": ("sentences", (1, 10, 100), lambda n: [*sweep, f"--test_sentences={n}"]),
        "lens": ("words", (3, 30, 300), lambda n: ["lens", decoder, f"--prompt={inputs.words(n)}"]),
        "export": ("", (1,), lambda _: ["export", f"--control={control}", "--format=pytorch"]),
        "embed": ("sentences", (1, 100, 1000), lambda n: ["embed", *vectors, f"--sentences={n}"]),
        "svcca": ("samples", (500, 1012, 10120), lambda n: ["svcca", *inputs.arrays(n)]),
        "typology": ("sentences", (30, 100, 1000), lambda n: [*typology, f"--sentences={n}"]),
        "finetune": (
            "pairs",
            (20, 90, 900),
            lambda n: [*finetune, "--max_epochs=1", f"--pairs={n}"],
        ),
        "translate": (
            "sentences",
            (1, 32, 320),
            lambda n: [*translate, inputs.prompts(inputs.columns["en"][:n])],
        ),
    }


def run_command(folder: Path, arguments: list[str]) -> dict:
    from langdims_jax.cli.main import run

    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        out = [] if arguments[0] in ("score", "svcca") else [f"--out={scratch}/out"]
        assert run([*arguments, *out]) == 0
    return {}


def time_commands(inputs: Inputs) -> None:
    for name, (unit, sizes, arguments) in commands(inputs).items():
        if FLAGS.only and name not in FLAGS.only:
            continue
        for size, count in zip(sizes, (2, 2, 1), strict=False):
            with tempfile.TemporaryDirectory() as cache:
                job = "commands.run_command", inputs.folder, cache
                runs = [spawn(*job, arguments=arguments(size)) for _ in range(count)]
            seconds = " / ".join(f"{run['process']:.1f}" for run in runs)
            peak = runs[0]["peak_bytes"] / 1e9
            print(f"{name}, {size} {unit}: {seconds} s, {peak:.2f} GB", flush=True)


def time_functions(inputs: Inputs) -> None:
    decoder, encoder = ld.load_model(DECODER), ld.load_encoder(ENCODER)

    def texts(count: int) -> list[str]:
        return [text for _, text in inputs.mixed(count)]

    generate = functools.partial(ld.generate, decoder, decoding=ld.Decoding(32))
    english = inputs.columns["en"] * 10
    for name, function, make, sizes in (
        ("generate", generate, texts, (1, 32, 320)),
        ("hidden_states", functools.partial(ld.hidden_states, decoder), inputs.words, (3, 30, 300)),
        ("logits", functools.partial(ld.logits, decoder), inputs.words, (3, 30, 300)),
        ("logit_lens", functools.partial(ld.logit_lens, decoder), inputs.words, (3, 30, 300)),
        ("embed", functools.partial(ld.embed, encoder), texts, (1, 100, 1000)),
        ("svcca", lambda pair: ld.svcca(*pair), inputs.matrices, (500, 1012, 10120)),
        ("linear_cka", lambda pair: ld.linear_cka(*pair), inputs.matrices, (500, 1012, 10120)),
        ("score", lambda x: ld.score(x, "en", english[: len(x)]), texts, (10, 1000, 10000)),
        ("score_answers", lambda x: ld.score_answers(x, "en", x), texts, (10, 1000, 10000)),
    ):
        seconds = (timed(functools.partial(function, make(n)), 2)[1][1] for n in sizes)
        print(f"{name}() at {sizes}: {' / '.join(f'{x:.3f}' for x in seconds)} s", flush=True)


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
        if not FLAGS.only or "functions" in FLAGS.only:
            time_functions(inputs)


if __name__ == "__main__":
    app.run(main)
