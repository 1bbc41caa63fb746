"""The sides of the fine-tuning benchmarks. Each runs in a process of its own."""

import json
import os
import random
import time
from pathlib import Path
from typing import Any

import numpy as np
import workload
from sides import jax_peak_bytes, timed, torch_peak_bytes, watch_compiling

from langdims_jax.finetune.data.pairs import Pair, read_pairs

_BATCH, _MAX_LENGTH, _MAX_NEW_TOKENS = 16, 50, 128


def make_model(folder: Path, shape: str, tokenizer: str | None) -> dict:
    import torch
    import transformers

    model = transformers.MT5ForConditionalGeneration(
        transformers.MT5Config(**workload.T5_SHAPES[shape])
    )
    model.lm_head.weight = torch.nn.Parameter(0.05 * torch.randn_like(model.shared.weight))
    model.save_pretrained(folder / "model")
    if tokenizer:
        pipeline = transformers.AutoTokenizer.from_pretrained(tokenizer).backend_tokenizer
        pieces = json.loads(pipeline.to_str())["model"]["vocab"][1:]  # without <s>, as T5's
    else:
        pieces = _make_up_pairs(folder / "pairs.tsv")
    transformers.T5Tokenizer(list(map(tuple, pieces)), extra_ids=0).save_pretrained(
        folder / "model"
    )
    return {}


def _make_up_pairs(path: Path) -> list[tuple[str, float]]:
    """As many pairs as ALT has, of about 30 words a side by Zipf's law. Returns the vocabulary."""
    rng, words = np.random.default_rng(0), 250_000

    def sentence() -> str:
        ranks = words ** rng.random(2 + int(rng.lognormal(np.log(26), 0.45)))
        return " ".join(f"w{int(rank)}" for rank in ranks)

    path.write_text("\n".join(["ja\ten", *(f"{sentence()}\t{sentence()}" for _ in range(20_000))]))
    pieces = ["<pad>", "</s>", "<unk>", *"▁w0123456789", *(f"▁w{n}" for n in range(words))]
    return [(piece, -10.0) for piece in pieces]


def _shuffled(corpus: str, langs: list[str]) -> list[Pair]:
    pairs, _ = read_pairs(corpus, langs)
    return random.Random(0).sample(pairs, len(pairs))


def train(folder: Path, corpus: str, langs: list, dtype: str, steps: int, trim: bool) -> dict:
    """Each size of batch runs once before the clock starts, so that it is compiled."""
    import jax

    import langdims_jax as ld
    from langdims_jax.finetune.stage import Stage, Trainee

    compiling, pairs = watch_compiling(), _shuffled(corpus, langs)
    texts = [text for pair in pairs for text in pair] if trim else None
    model = ld.TranslationModel(folder / "model", dtype)
    trainee = Trainee(Stage("", [], pairs, trim_to=texts), model, ld.Training(), model.mesh)
    optimiser, compiled = trainee.optimiser, set()
    state = optimiser.start(trainee.load())

    def run(only_new_sizes: bool) -> None:
        nonlocal state
        for step, indices in enumerate(np.arange(_BATCH * steps).reshape(steps, _BATCH)):
            batch = trainee.examples.batch(indices, _BATCH, optimiser.shape)
            if not only_new_sizes or batch.labels.shape not in compiled:
                state, _ = optimiser.step(state, optimiser.put(batch), step)
                compiled.add(batch.labels.shape)
        jax.block_until_ready(state)

    run(only_new_sizes=True)
    _, seconds = timed(lambda: run(only_new_sizes=False), 1)
    return {
        "seconds": seconds,
        "compile_seconds": sum(compiling),
        "device_peak_bytes": jax_peak_bytes(),
    }


def trainer(folder: Path, corpus: str, langs: list, dtype: str, steps: int) -> dict:
    """Dynamic padding, fused AdamW and, for bfloat16, autocast; on the same pairs, in order."""
    import torch
    import transformers

    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder / "model")
    assert model.lm_head.weight is not model.shared.weight
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "model")
    pairs, has_gpu = _shuffled(corpus, langs)[: _BATCH * steps], torch.cuda.is_available()
    rows = [
        tokenizer(source, text_target=target, max_length=_MAX_LENGTH, truncation=True)
        for source, target in pairs[:_BATCH] + pairs
    ]
    ends: list[float] = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            if has_gpu and len(ends) in (0, steps):
                torch.cuda.synchronize()
            ends.append(time.perf_counter())

    arguments = transformers.Seq2SeqTrainingArguments(
        str(folder / "trainer"),
        per_device_train_batch_size=_BATCH,
        num_train_epochs=1,
        learning_rate=5e-4,
        optim="adamw_torch_fused",
        bf16=dtype == "bfloat16",
        use_cpu=not has_gpu,
        train_sampling_strategy="sequential",
        save_strategy="no",
        disable_tqdm=True,
    )
    collator = transformers.DataCollatorForSeq2Seq(tokenizer, model)
    transformers.Seq2SeqTrainer(model, arguments, collator, rows, callbacks=[Clock()]).train()
    return {"seconds": [ends[-1] - ends[0]], "device_peak_bytes": torch_peak_bytes()}


def translate(
    folder: Path,
    model: str,
    prefix: str,
    corpus: str,
    langs: list,
    texts: int,
    dtype: str,
    beams: int,
) -> dict:
    import langdims_jax as ld

    compiling, loaded = watch_compiling(), ld.load_translator(model, dtype=dtype)
    sources = [pair.target for pair in _shuffled(corpus, langs)[:texts]]
    search = {"prefix": prefix, "num_beams": beams, "max_new_tokens": _MAX_NEW_TOKENS}
    outputs, seconds = timed(lambda: ld.translate(loaded, sources, **search), 1)
    return {
        "seconds": seconds,
        "compile_seconds": sum(compiling),
        "outputs": outputs,
        "device_peak_bytes": jax_peak_bytes(),
    }


def generate(
    folder: Path,
    model: str,
    prefix: str,
    corpus: str,
    langs: list,
    texts: int,
    dtype: str,
    beams: int,
    size: int,
) -> dict:
    """Length-sorted batches."""
    import torch
    import transformers

    device = "cuda" if torch.cuda.is_available() else "cpu"
    network = transformers.AutoModelForSeq2SeqLM.from_pretrained(model, dtype=dtype).to(device)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    sources = [prefix + pair.target for pair in _shuffled(corpus, langs)[:texts]]

    def run() -> list[str]:
        order, outputs = np.argsort([len(x) for x in tokenizer(sources).input_ids]), []
        for start in range(0, len(order), size):
            batch = [sources[index] for index in order[start : start + size]]
            inputs = tokenizer(batch, padding=True, return_tensors="pt").to(device)
            tokens = network.generate(**inputs, num_beams=beams, max_new_tokens=_MAX_NEW_TOKENS)
            outputs += tokenizer.batch_decode(tokens, skip_special_tokens=True)
        return [outputs[index] for index in np.argsort(order)]

    outputs, seconds = timed(run, 1)
    return {"seconds": seconds, "outputs": outputs, "device_peak_bytes": torch_peak_bytes()}


def convert(folder: Path, model: str) -> dict:
    import ctranslate2
    import transformers

    ctranslate2.converters.TransformersConverter(model).convert(str(folder / "ct2"), force=True)
    transformers.AutoTokenizer.from_pretrained(model).save_pretrained(folder / "ct2")
    return {}


def ctranslate(
    folder: Path,
    model: str,
    prefix: str,
    corpus: str,
    langs: list,
    texts: int,
    dtype: str,
    beams: int,
    size: int,
) -> dict:
    """On the converted model, with every core. It sorts by length itself."""
    import ctranslate2
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "ct2/tokenizer.json"))
    translator = ctranslate2.Translator(
        str(folder / "ct2"), compute_type=dtype, intra_threads=os.process_cpu_count()
    )
    sources = [prefix + pair.target for pair in _shuffled(corpus, langs)[:texts]]

    def run() -> list[str]:
        results = translator.translate_batch(
            [each.tokens for each in tokenizer.encode_batch(sources)],
            max_batch_size=size,
            beam_size=beams,
            max_decoding_length=_MAX_NEW_TOKENS,
        )
        return tokenizer.decode_batch(
            [list(map(tokenizer.token_to_id, each.hypotheses[0])) for each in results]
        )

    outputs, seconds = timed(run, 1)
    return {"seconds": seconds, "outputs": outputs}
