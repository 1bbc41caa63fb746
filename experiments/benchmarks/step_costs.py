"""What steering adds to a job, and how near a decode step comes to the memory's limit."""

import dataclasses
import functools
import statistics
from pathlib import Path

import jax
import numpy as np
import workload
from sides import timed

import langdims_jax as ld
from langdims_jax.runtime.decoding import PAPER_DECODING
from langdims_jax.runtime.generate.completing import complete
from langdims_jax.runtime.model_runner import Choosing
from langdims_jax.runtime.sampling import Sampler
from langdims_jax.runtime.steps import Runs, Step
from langdims_jax.steering.edits import build_edit
from langdims_jax.steering.requests import guarded, specs_for, steered_requests

_STEPS = 20


def steering(folder: Path, count: int, dtype: str, repeats: int) -> dict:
    """With one control, with another for each row, and with programs that have no edit at all."""
    name, prompts, lengths, _ = workload.load(folder, count)
    model, control = ld.LanguageModel(name, dtype), ld.load_control(folder / "control.safetensors")
    model.tokenizer.end_tokens = frozenset()  # so that all make the same number of tokens
    same = specs_for(model, count, control, "fr", False)
    kinds = [
        each._replace(language=dataclasses.replace(each.language, values=each.language.values + n))
        for n, each in enumerate(same[:256])
    ]

    def run(specs: list) -> list:
        limits = lengths or [16] * count
        edit, requests = steered_requests(model.config, model.encode(prompts), specs, limits)
        edit, marks = guarded(model, edit, specs)
        requests = [x._replace(marks=marks[spec]) for x, spec in zip(requests, specs, strict=True)]
        return list(complete(model, requests, ld.Decoding(), edit if any(specs) else None))

    different = [kinds[n % len(kinds)] for n in range(count)]
    ways = {"unsteered": [None] * count, "one control": same, f"{len(kinds)} controls": different}
    on_answer = [each._replace(positions="answer", protects=True) for each in different]
    ways[f"{len(kinds)} guarded controls on the answer"] = on_answer
    rounds = [
        {key: timed(functools.partial(run, each), 1)[1][0] for key, each in ways.items()}
        for _ in range(repeats + 1)
    ]
    return {"ways": {key: statistics.median(each[key] for each in rounds[1:]) for key in ways}}


def decoding(folder: Path, dtype: str, cases: list[tuple[int, int]]) -> dict:
    """For each number of rows and of keys a row: the seconds of a steered step, with its upload and
    its sampling, and the bytes that it must read."""
    model, rng = ld.LanguageModel(workload.load(folder, 1).model, dtype), np.random.default_rng(0)
    runner, config, page = model.runner, model.config, model.runner.sizes.page
    lookup = (
        0 if config.tied_embeddings else config.vocab_size * config.width * model.dtype.itemsize
    )
    job = build_edit(config, [])[0], Sampler.of(PAPER_DECODING), np.zeros(1024, np.int32)
    edit, *choosing = runner.put(job)
    choosing = Choosing(*choosing)

    def measure(rows: int, keys: int) -> tuple[int, int, float, int]:
        cache, pages = runner.borrow_cache([keys] * rows), -(-keys // page)
        assert cache.pools[0].pages > rows * pages, "These keys do not fit in memory."
        for n, stored in enumerate(cache.layers):  # zeros would draw less power
            numbers = jax.random.normal(jax.random.key(n), stored.shape, model.dtype)
            cache.layers[n] = jax.device_put(numbers.view(stored.dtype), stored.sharding)
        tables = np.zeros((1, rows, cache.width), np.int32)
        tables[0, :, :pages] = 1 + rng.permutation(rows * pages).reshape(rows, pages)
        size = next(each for each in runner.sizes.decode if each >= rows)
        runs = Runs(np.arange(rows), np.full(rows, keys - 1), np.ones(rows, int))
        step = Step.of(runner.shape_of(cache, size, rows), runs, tables)
        step.parts.tokens[:] = rng.integers(config.vocab_size, size=size)

        def decode() -> None:
            jax.block_until_ready(
                [runner.run(cache, [step], edit, choosing, rows) for _ in range(_STEPS)]
            )

        seconds = statistics.median(timed(decode, 4)[1][1:]) / _STEPS
        cached = rows * keys * sum(runner.slot_bytes)
        return rows, keys, seconds, runner.weight_bytes - lookup + cached

    return {"steps": [measure(*case) for case in cases]}
