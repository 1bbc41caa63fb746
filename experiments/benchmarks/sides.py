"""The two sides of the generation benchmark. Each runs in a process of its own."""

import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import workload


def _timed(job: Callable[[], Any], repeats: int) -> tuple[Any, list[float]]:
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = job()
        seconds.append(time.perf_counter() - start)
    return result, seconds


def langdims(folder: Path, count: int, dtype: str, repeats: int) -> dict:
    import jax

    import langdims_jax as ld
    from langdims_jax.steering.generation import Job

    compiling = []  # tracing, lowering, and compiling or reading the cache
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, seconds, **_: compiling.append(
            seconds * event.startswith("/jax/core/compile")
        )
    )
    name, prompts, lengths = workload.load(folder, count)
    model = ld.load_model(name, dtype=dtype)
    control = ld.load_control(folder / "control.safetensors")
    decoding = ld.Decoding(workload.MAX_NEW_TOKENS, "\n", workload.REPETITION_PENALTY)

    def generate() -> list:
        job = Job(model, prompts, control, decoding=decoding)
        for index, length in enumerate(lengths or ()):
            job.requests[index] = job.requests[index]._replace(max_new_tokens=length)
        return sorted(job.run())

    done, seconds = _timed(generate, repeats)
    pool = model.programs.borrow_pool(0, 0)
    return {
        "seconds": seconds,
        "compile_seconds": sum(compiling),
        "outputs": [each.text for each in done],
        "tokens": sum(len(each.tokens) for each in done),
        "weight_bytes": sum(array.nbytes for array in jax.tree.leaves(model.decoder)),
        "cache_bytes": sum(array.nbytes for array in jax.tree.leaves(pool.stages)),
        "device_peak_bytes": (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use"),
    }


def transformers(folder: Path, count: int, dtype: str, repeats: int, batch_size: int) -> dict:
    """Length-sorted batches with SDPA attention, and the overwrite in a forward hook.

    Tokens with a newline count as end tokens, which is quicker than `stop_strings`.
    """
    import safetensors
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name, prompts, lengths = workload.load(folder, count)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, device_map=device)
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token_id = 0
    ends = [token for piece, token in tokenizer.get_vocab().items() if {"Ċ", "\n"} & set(piece)]
    ends = None if lengths else [*ends, tokenizer.eos_token_id]

    with safetensors.safe_open(folder / "control.safetensors", "pt", device) as file:
        setting = json.loads(file.metadata()["languages"])["fr"]
        indices = file.get_tensor("fr.indices").long()
        values = (setting["alpha"] * file.get_tensor("fr.values")).to(model.dtype)
    batch: Any = None

    def overwrite(module: Any, inputs: Any, hidden: torch.Tensor) -> None:
        if hidden.shape[1] == 1:
            hidden[..., indices] = values
        else:
            after_first = batch.attention_mask.cumsum(1)[..., None] > 1
            hidden[..., indices] = torch.where(after_first, values, hidden[..., indices])

    model.model.layers[setting["layer"] - 1].register_forward_hook(overwrite)

    @torch.inference_mode()
    def generate() -> list[list[int]]:
        nonlocal batch
        sizes = [len(tokens) for tokens in tokenizer(prompts).input_ids]
        order, outputs = sorted(range(count), key=sizes.__getitem__), {}
        for start in range(0, count, batch_size):
            rows = order[start : start + batch_size]
            batch = tokenizer([prompts[row] for row in rows], padding=True, return_tensors="pt")
            batch = batch.to(device)
            width = batch.input_ids.shape[1]
            limits = [lengths[row] if lengths else workload.MAX_NEW_TOKENS for row in rows]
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
        return [outputs[row] for row in range(count)]

    outputs, seconds = _timed(generate, repeats)
    texts = tokenizer.batch_decode(outputs, skip_special_tokens=True)
    return {
        "seconds": seconds,
        "outputs": [text.partition("\n")[0] for text in texts],
        "tokens": sum(token != 0 for output in outputs for token in output),
        "device_peak_bytes": torch.cuda.max_memory_allocated() if device == "cuda" else None,
    }


def steering_cost(folder: Path, count: int, dtype: str, repeats: int) -> dict:
    """The same steps with an edit, and with programs that were compiled without one."""
    import langdims_jax as ld
    from langdims_jax.runtime.engine import complete
    from langdims_jax.steering.generation import Job

    name, prompts, _ = workload.load(folder, count)
    model = ld.load_model(name, dtype=dtype)
    model.checkpoint.end_tokens = frozenset()  # so that both make the same number of tokens
    decoding = ld.Decoding(max_new_tokens=16)
    job = Job(model, prompts, ld.load_control(folder / "control.safetensors"), decoding=decoding)
    runs = {
        "steered": lambda: list(job.run()),
        "unsteered": lambda: list(complete(model, job.requests, decoding, edit=None)),
    }
    rounds = [{key: _timed(run, 1)[1][0] for key, run in runs.items()} for _ in range(repeats + 1)]
    return {key: [each[key] for each in rounds[1:]] for key in runs}
