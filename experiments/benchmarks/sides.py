"""The sides of the steering benchmarks. Each runs in a process of its own."""

import functools
import json
import random
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import workload


def timed(job: Callable[[], Any], repeats: int) -> tuple[Any, list[float]]:
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = job()
        seconds.append(time.perf_counter() - start)
    return result, seconds


def watch_compiling() -> list[float]:
    """Receives the seconds of tracing, lowering, and compiling or reading the cache."""
    import jax

    compiling: list[float] = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, seconds, **_: compiling.append(
            seconds * event.startswith("/jax/core/compile")
        )
    )
    return compiling


def jax_peak_bytes() -> int | None:
    import jax

    return (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use")


def torch_peak_bytes() -> int | None:
    import torch

    return torch.cuda.max_memory_allocated() if torch.cuda.is_available() else None


def langdims(
    folder: Path, count: int, dtype: str, repeats: int, settings: list | None = None
) -> dict:
    import jax

    import langdims_jax as ld
    from langdims_jax.steering.generation import Job

    compiling = watch_compiling()
    name, prompts, lengths, by_row = workload.load(folder, count, settings)
    steerings = [ld.Steering("fr", *setting) for setting in by_row]
    model = ld.load_model(name, dtype=dtype)
    control = ld.load_control(folder / "control.safetensors")
    decoding = ld.Decoding(workload.MAX_NEW_TOKENS, "\n", workload.REPETITION_PENALTY)

    def generate() -> list:
        job = Job(model, prompts, control, steerings, decoding)
        for index, length in enumerate(lengths or ()):
            job.requests[index] = job.requests[index]._replace(max_new_tokens=length)
        return sorted(job.run())

    done, seconds = timed(generate, repeats)
    cache = model.runner.borrow_cache(0, 0)
    return {
        "seconds": seconds,
        "compile_seconds": sum(compiling),
        "outputs": [each.text for each in done],
        "tokens": sum(len(each.tokens) for each in done),
        "weight_bytes": sum(array.nbytes for array in jax.tree.leaves(model.decoder)),
        "cache_bytes": sum(array.nbytes for array in jax.tree.leaves(cache.layers)),
        "device_peak_bytes": jax_peak_bytes(),
    }


def sweep_command(folder: Path, count: int, flags: list[str]) -> dict:
    """The whole command, which also measures the dimensions, scores, and writes the report."""
    from langdims_jax.cli.main import run

    compiling, model = watch_compiling(), workload.load(folder, count).model
    with tempfile.TemporaryDirectory() as out:
        files = f"--model={model}", f"--test={folder / 'test.jsonl'}", f"--out={out}"
        command = ["sweep", *files, f"--test_sentences={count}", "--langs=fr", "--methods=paper"]
        status, seconds = timed(lambda: run([*command, *flags]), 1)
        assert status == 0
        with Path(out, "generations.jsonl").open("rb") as file:
            rows = [
                (r["example"], r["layer"], r["alpha"], r["output"]) for r in map(json.loads, file)
            ]
    outputs = [output for *_, output in sorted(rows)]
    return {"seconds": seconds, "compile_seconds": sum(compiling), "outputs": outputs}


def transformers(
    folder: Path,
    count: int,
    dtype: str,
    repeats: int,
    batch_size: int,
    settings: list | None = None,
    by_setting: bool = False,
    sample: int | None = None,
    to_limit: bool = False,
) -> dict:
    """Length-sorted batches with SDPA attention, and each row's overwrite in forward hooks.

    Tokens with a newline count as end tokens, which is quicker than `stop_strings`.

    Args:
        by_setting: run one setting after another, rather than mixing them.
        sample: run only this many rows, and as the paper's authors do: on past any newline,
            and with `to_limit` past an end token too, as a base model does.
    """
    import safetensors
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name, prompts, lengths, by_row = workload.load(folder, count, settings)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, device_map=device)
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token_id = 0
    ends = [token for piece, token in tokenizer.get_vocab().items() if {"Ċ", "\n"} & set(piece)]
    ends = None if lengths or to_limit else [*([] if sample else ends), tokenizer.eos_token_id]
    chosen = random.Random(0).sample(range(len(prompts)), sample) if sample else range(len(prompts))

    with safetensors.safe_open(folder / "control.safetensors", "pt", device) as file:
        own = json.loads(file.metadata()["languages"])["fr"]
        indices, values = file.get_tensor("fr.indices").long(), file.get_tensor("fr.values")
    layers, alphas = zip(*(each or (own["layer"], own["alpha"]) for each in by_row), strict=True)
    batch: Any = None
    edits: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # by layer: which rows, and the values

    def overwrite(layer: int, module: Any, inputs: Any, hidden: torch.Tensor) -> None:
        if layer in edits:
            here, written = edits[layer]
            if hidden.shape[1] > 1:
                here = here & (batch.attention_mask.cumsum(1)[..., None] > 1)
            hidden[..., indices] = torch.where(here, written, hidden[..., indices])

    for layer in set(layers):
        model.model.layers[layer - 1].register_forward_hook(functools.partial(overwrite, layer))

    @torch.inference_mode()
    def generate() -> list[list[int]]:
        nonlocal batch, edits
        sizes, outputs = [len(tokens) for tokens in tokenizer(prompts).input_ids], {}
        order = sorted(chosen, key=lambda row: (by_row[row] if by_setting else (), sizes[row]))
        for start in range(0, len(order), batch_size):
            rows = order[start : start + batch_size]
            at, strengths = (
                torch.tensor([column[row] for row in rows], device=device)[:, None, None]
                for column in (layers, alphas)
            )
            written = (strengths * values).to(model.dtype)
            edits = {layers[row]: (at == layers[row], written) for row in rows}
            batch = tokenizer([prompts[row] for row in rows], padding=True, return_tensors="pt")
            batch = batch.to(device)
            width = batch.input_ids.shape[1]
            most = workload.MAX_NEW_TOKENS
            limits = [lengths[row] if lengths and not sample else most for row in rows]
            stops = width + torch.tensor(limits, device=device)
            new = model.generate(
                input_ids=batch.input_ids,
                attention_mask=batch.attention_mask,
                do_sample=False,
                max_new_tokens=max(limits),
                repetition_penalty=workload.REPETITION_PENALTY,
                eos_token_id=ends,
                pad_token_id=0,
                stopping_criteria=[lambda ids, _, stops=stops: ids.shape[1] >= stops],
            )[:, width:].tolist()
            outputs |= {row: new[n][: limits[n]] for n, row in enumerate(rows)}
        return [outputs[row] for row in chosen]

    outputs, seconds = timed(generate, repeats)
    texts = tokenizer.batch_decode(outputs, skip_special_tokens=True)
    return {
        "seconds": seconds,
        "outputs": [text.partition("\n")[0] for text in texts],
        "tokens": sum(token != 0 for output in outputs for token in output),
        "device_peak_bytes": torch_peak_bytes(),
    }


def steering_cost(folder: Path, count: int, dtype: str, repeats: int) -> dict:
    """With one control, with another for each row, and with programs that have no edit at all."""
    import dataclasses

    import langdims_jax as ld
    from langdims_jax.runtime.generate.completing import complete
    from langdims_jax.steering.generation import specs_for, steered_requests

    name, prompts, lengths, _ = workload.load(folder, count)
    model, control = (
        ld.load_model(name, dtype=dtype),
        ld.load_control(folder / "control.safetensors"),
    )
    model.checkpoint.end_tokens = frozenset()  # so that all make the same number of tokens
    same = specs_for(model, count, control, "fr", False)
    different = [
        each._replace(language=dataclasses.replace(each.language, values=each.language.values + n))
        for n, each in enumerate(same)
    ]

    def run(settings: list) -> list:
        limits = lengths or [16] * count
        edit, requests = steered_requests(model.config, model.encode(prompts), settings, limits)
        return list(complete(model, requests, ld.Decoding(), edit if any(settings) else None))

    ways = {"unsteered": [None] * count, "one control": same, f"{count} controls": different}
    rounds = [
        {key: timed(functools.partial(run, each), 1)[1][0] for key, each in ways.items()}
        for _ in range(repeats + 1)
    ]
    return {"ways": {key: [each[key] for each in rounds[1:]] for key in ways}}


def decoding(folder: Path, dtype: str) -> dict:
    """Seconds of a decode step, and the bytes that it must read: weights, keys and values."""
    import langdims_jax as ld
    from langdims_jax.runtime.generate.completing import complete
    from langdims_jax.runtime.generate.requests import Request

    model, steps = ld.load_model(workload.load(folder, 1).model, dtype=dtype), []
    config, short, long = model.config, 16, 112
    model.checkpoint.end_tokens = frozenset()
    lookup = 0 if config.tied_embeddings else config.vocab_size * config.width
    cached = 2 * config.layers * model.runner.key_bytes * (short + long) / 2

    def seconds(rows: int, tokens: int) -> float:
        requests = [Request([row], tokens) for row in range(rows)]
        return min(timed(lambda: list(complete(model, requests, ld.Decoding())), 3)[1])

    for rows in (1, 64):
        each = (seconds(rows, long) - seconds(rows, short)) / (long - short)
        steps.append(
            (rows, each, (model.parameters - lookup) * model.dtype.itemsize + rows * cached)
        )
    return {"steps": steps}
