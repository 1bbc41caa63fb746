"""Every public function that does work, on a small input and on ten times that.

    python experiments/benchmarks/functions.py [--only=generate,score]

Models are loaded beforehand, and the caches start empty. A function is called twice on the small
input and once on the large one. Compiling is summed over these calls, and left out of each time.
Memory is the process's peak during the large call, above what it held before. It needs Linux.
"""

import dataclasses
import functools
import itertools
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import sacrebleu
import torch
import transformers
from absl import app, flags, logging
from commands import DECODER, ENCODER, LANGS, T5, Inputs
from sides import timed, watch_compiling

import langdims_jax as ld

FLAGS = flags.FLAGS
_BATCH, _NEW, _PREFIX = 16, 16, "translate English to German: "


@dataclasses.dataclass
class Case:
    name: str
    size: int
    unit: str
    make: Callable[[int], Any]  # the input, which is not timed
    call: Callable[[Any], object]
    peer: Callable[[Any], object] | None = None


class Peer:
    """transformers in float32, on batches that are sorted by length."""

    def __init__(self, kind: Any, name: str, side: str = "right") -> None:
        self.model = kind.from_pretrained(name, dtype="float32")
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side=side)

    def batches(self, texts: list[str] | str) -> Iterator[Any]:
        ordered = [texts] if isinstance(texts, str) else sorted(texts, key=self._length)
        for batch in itertools.batched(ordered, _BATCH, strict=False):
            yield self.tokenizer(list(batch), padding=True, return_tensors="pt")

    def generate(self, texts: list[str]) -> list:
        return [self.model.generate(**x, max_new_tokens=_NEW) for x in self.batches(texts)]

    def states(self, texts: list[str] | str) -> list:
        return [self.model.base_model(**x, output_hidden_states=True) for x in self.batches(texts)]

    def logits(self, text: str) -> list:
        return [self.model(**x) for x in self.batches(text)]

    def _length(self, text: str) -> int:
        return len(self.tokenizer(text).input_ids)


def steering(inputs: Inputs, fresh: Callable[[], Path]) -> Iterator[Case]:
    model, short = ld.load_model(DECODER, dtype="float32"), ld.Decoding(_NEW)
    peer = Peer(transformers.AutoModelForCausalLM, DECODER, "left")
    english, words = inputs.english, inputs.words

    def find(count: int) -> ld.Control:
        recipe = ld.Recipe("diffmean", layer=20, alpha=1, sentences=count)
        return ld.find_control(model, inputs.columns, "fr", recipe, cost_sentences=0)

    def sweep(count: int) -> ld.SweepFolder:
        task = ld.Task("sample", test_sentences=count, cost_sentences=0)
        grid = ld.Grid(["paper"], layers=[20, 22], alphas=[0.3], sentences=[4])
        return ld.sweep(model, inputs.columns, task, "fr", fresh(), grid, decoding=short)

    def stream_text(count: int) -> list[str]:
        return list(ld.stream_text(model, "1, 2, 3, 4, 5,", decoding=ld.Decoding(count)))

    generate = functools.partial(ld.generate, model, decoding=short)
    lens = functools.partial(ld.logit_lens, model)
    yield Case("find_control", 4, "sentences", int, find)
    yield Case("generate", 4, "prompts", english, generate, peer.generate)
    yield Case("stream", 4, "prompts", english, lambda x: [*ld.stream(model, x, decoding=short)])
    yield Case("stream_text", 6, "tokens", int, stream_text)
    yield Case("capture", 4, "texts", english, lambda x: ld.capture(model, x), peer.states)
    yield Case("stream_states", 4, "texts", english, lambda x: [*ld.stream_states(model, x)])
    yield Case("log_probs", 4, "texts", english, lambda x: ld.log_probs(model, "News:", x))
    yield Case(
        "hidden_states", 25, "words", words, lambda x: ld.hidden_states(model, x), peer.states
    )
    yield Case("logits", 25, "words", words, lambda x: ld.logits(model, x), peer.logits)
    yield Case("logit_lens", 8, "words", words, lens)
    yield Case(
        "save_lens",
        8,
        "words",
        lambda n: lens(words(n)),
        lambda x: ld.save_lens(x, fresh().with_suffix(".png")),
    )
    swept = functools.cache(sweep)
    yield Case("sweep", 3, "sentences", int, sweep)
    yield Case("write_report", 3, "sentences", swept, ld.write_report)


def vectors(inputs: Inputs, fresh: Callable[[], Path]) -> Iterator[Case]:
    model, peer = ld.load_encoder(ENCODER, dtype="float32"), Peer(transformers.AutoModel, ENCODER)
    corpus, langs = ld.read_corpus("sample", LANGS), LANGS[:4]

    def study(count: int) -> ld.Study:
        analysis = ld.Analysis(sentences=count, variance=0.5)
        return ld.study_typology(model, corpus, "sample", fresh(), langs, analysis)

    def embed_corpus(count: int) -> object:
        return ld.embed_corpus(model, corpus, fresh(), langs, sentences=count)

    yield Case("embed", 10, "sentences", inputs.texts, lambda x: ld.embed(model, x), peer.states)
    yield Case("embed_corpus", 5, "sentences", int, embed_corpus)
    yield Case("study_typology", 8, "sentences", int, study)
    yield Case(
        "write_typology_report", 8, "sentences", functools.cache(study), ld.write_typology_report
    )
    yield Case("svcca", 1000, "samples", inputs.matrices, lambda x: ld.svcca(*x))
    yield Case(
        "linear_cka", 1000, "samples", inputs.matrices, lambda x: ld.linear_cka(*x), numpy_cka
    )
    yield Case("svcca_matrix", 1000, "samples", lambda n: inputs.matrices(n) * 2, ld.svcca_matrix)


def translating(inputs: Inputs, _: Callable[[], Path]) -> Iterator[Case]:
    model = ld.load_translator(T5, dtype="float32")
    peer = Peer(transformers.AutoModelForSeq2SeqLM, T5)
    yield Case(
        "translate",
        6,
        "sentences",
        lambda n: [_PREFIX + text for text in inputs.english(n)],
        lambda x: ld.translate(model, x, prefix="", max_new_tokens=_NEW),
        peer.generate,
    )


def scoring(inputs: Inputs, fresh: Callable[[], Path]) -> Iterator[Case]:
    def distinct(count: int) -> list[str]:
        return [f"{text} {n}" for n, text in enumerate(inputs.english(count))]

    def with_sacrebleu(texts: list[str]) -> object:
        references = texts[::-1]
        each = [sacrebleu.sentence_bleu(x, [y]) for x, y in zip(texts, references, strict=True)]
        return (
            each,
            sacrebleu.corpus_bleu(texts, [references]),
            sacrebleu.corpus_chrf(texts, [references]),
        )

    def table(count: int) -> Path:
        return inputs.table([{"en": text, "fr": text} for text in distinct(count)])

    yield Case(
        "score", 500, "outputs", distinct, lambda x: ld.score(x, "en", x[::-1]), with_sacrebleu
    )
    yield Case(
        "score_answers", 500, "outputs", distinct, lambda x: ld.score_answers(x, "en", x[::-1])
    )
    yield Case(
        "score_questions",
        500,
        "outputs",
        distinct,
        lambda x: ld.score_questions(x, "en", ["the"] * len(x)),
    )
    yield Case("relevance", 10, "outputs", distinct, lambda x: ld.relevance(x, x[::-1]))
    yield Case("read_corpus", 10_000, "rows", table, lambda x: ld.read_corpus(x, ["en", "fr"]))


def numpy_cka(matrices: list[np.ndarray]) -> float:
    a, b = (x - x.mean(0) for x in matrices)
    return np.linalg.norm(a.T @ b) ** 2 / np.linalg.norm(a.T @ a) / np.linalg.norm(b.T @ b)


def memory(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measure(case: Case, compiling: list[float]) -> str:
    def seconds_of(given: Any) -> float:
        before = sum(compiling)
        return timed(lambda: case.call(given), 1)[1][0] - (sum(compiling) - before)

    small, large = case.make(case.size), None
    compiling.clear()
    first, second = seconds_of(small), seconds_of(small)
    compiled, large = sum(compiling), case.make(10 * case.size)
    compiling.clear()
    Path("/proc/self/clear_refs").write_text("5")
    held, larger = memory("VmRSS"), seconds_of(large)
    grown, compiled, ratios = memory("VmHWM") - held, compiled + sum(compiling), ""
    if case.peer:
        with torch.inference_mode():
            theirs = [
                timed(functools.partial(case.peer, x), n)[1][-1]
                for x, n in ((small, 2), (large, 1))
            ]
        ratios = f"{theirs[0] / second:.1f} / {theirs[1] / larger:.1f}"
    cells = f"{first:.2f} / {second:.2f}", f"{larger:.2f}", f"{compiled:.1f}", f"{grown / 1e9:.2f}"
    return f"| `{case.name}` | {case.size:,} {case.unit} | {' | '.join(cells)} | {ratios} |"


def main(_: list[str]) -> None:
    logging.set_verbosity(logging.ERROR)
    transformers.logging.set_verbosity_error()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["LANGDIMS_CACHE"], numbers = f"{scratch}/cache", itertools.count()
        inputs, compiling = Inputs(Path(scratch)), watch_compiling()
        print("| Function | Input | First / second call | Ten times | Compiling | GB | Ratio |")
        for group in (steering, vectors, translating, scoring):
            for case in group(inputs, lambda: Path(scratch, str(next(numbers)))):
                if not FLAGS.only or case.name in FLAGS.only:
                    print(measure(case, compiling), flush=True)


if __name__ == "__main__":
    app.run(main)
