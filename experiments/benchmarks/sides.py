"""The sides of the steering benchmarks. Each runs in a process of its own."""

import functools
import itertools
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
    folder: Path,
    count: int,
    dtype: str,
    repeats: int,
    settings: list | None = None,
    limit: int = workload.MAX_NEW_TOKENS,
) -> dict:
    import langdims_jax as ld
    from langdims_jax.steering.generation import Job

    compiling = watch_compiling()
    name, prompts, lengths, by_row = workload.load(folder, count, settings)
    steerings = [ld.Steering("fr", *setting) for setting in by_row]
    model = ld.LanguageModel(name, dtype)  # as the commands do, so it compiles while it loads
    control = ld.load_control(folder / "control.safetensors")
    decoding = ld.Decoding(limit, "\n", workload.REPETITION_PENALTY)

    def generate() -> list:
        job = Job(model, prompts, control, steerings, decoding)
        for index, length in enumerate(lengths or ()):
            job.requests[index] = job.requests[index]._replace(max_new_tokens=length)
        return sorted(job.run())

    done, seconds = timed(generate, repeats)
    return {
        "seconds": seconds,
        "compile_seconds": sum(compiling),
        "outputs": [each.text for each in done],
        "tokens": sum(len(each.tokens) for each in done),
        "device_peak_bytes": jax_peak_bytes(),
    }


def sweep_command(folder: Path, count: int, flags: list[str]) -> dict:
    """The whole command, which also measures the dimensions, scores, and writes the report."""
    from langdims_jax.cli.main import run

    compiling, model = watch_compiling(), workload.load(folder, count).model
    with tempfile.TemporaryDirectory() as out:
        files = f"--model={model}", f"--test={folder / 'test.jsonl'}", f"--out={out}"
        command = ["sweep", *files, f"--test_sentences={count}", "--langs=fr", "--methods=paper"]
        command.append("--cost_sentences=0")  # which the peer does not measure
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


def continuous(folder: Path, count: int, dtype: str, repeats: int, batch_size: int) -> dict:
    """The continuous batching behind `generate_batch`, which lets each output have its own length.

    It has no repetition penalty and runs no hook here, so it does a little less than the others.
    """
    from transformers import (
        AutoModelForCausalLM,
        AutoTokenizer,
        ContinuousBatchingConfig,
        GenerationConfig,
    )

    name, prompts, lengths, _ = workload.load(folder, count)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, device_map="auto")
    tokenizer = AutoTokenizer.from_pretrained(name)
    batching = ContinuousBatchingConfig(
        block_size=16,
        num_blocks=16 * batch_size,
        max_batch_tokens=2 * batch_size,
        max_requests_per_batch=batch_size,
    )
    greedy = GenerationConfig(do_sample=False, eos_token_id=-1)
    with model.continuous_batching_context_manager(
        greedy, continuous_batching_config=batching
    ) as manager:

        def generate() -> list[list[int]]:
            pairs = zip(tokenizer(prompts).input_ids, lengths, strict=True)
            names = [manager.add_request(tokens, max_new_tokens=n) for tokens, n in pairs]
            done = {x.request_id: x.generated_tokens for x in itertools.islice(manager, count)}
            return [done[each] for each in names]

        outputs, seconds = timed(generate, repeats)
    return {
        "seconds": seconds,
        "outputs": tokenizer.batch_decode(outputs),
        "tokens": sum(map(len, outputs)),
        "device_peak_bytes": torch_peak_bytes(),
    }
