"""The sides of the typology benchmarks. Each runs in a process of its own."""

import concurrent.futures
import itertools
import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from sides import jax_peak_bytes, timed, torch_peak_bytes, watch_compiling
from typology_workload import load_vectors

_VARIANCE = 0.99


def _sample(out: str, lang: str) -> list:
    return np.load(Path(out, f"{lang}.npy"))[:, ::97, ::31].tolist()


def embed(
    folder: Path,
    model: str,
    corpus: str,
    langs: list,
    sentences: int,
    dtype: str,
    repeats: int,
) -> dict:
    import langdims_jax as ld

    compiling, loaded = watch_compiling(), ld.load_encoder(model, dtype=dtype)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        outs = [f"{scratch}/{number}" for number in range(repeats)]
        fresh = iter(outs)
        _, seconds = timed(
            lambda: ld.embed_corpus(loaded, corpus, next(fresh), langs, sentences=sentences),
            repeats,
        )
        outputs = _sample(outs[-1], langs[-1])
    return {
        "seconds": seconds,
        "compile_seconds": sum(compiling),
        "outputs": outputs,
        "device_peak_bytes": jax_peak_bytes(),
    }


def transformers(
    folder: Path,
    model: str,
    corpus: str,
    langs: list,
    sentences: int,
    dtype: str,
    repeats: int,
    batch_size: int,
) -> dict:
    """Length-sorted batches with SDPA attention, pooled on the device, a file for each language."""
    import torch
    from transformers import AutoModel, AutoTokenizer

    from langdims_jax.data.corpus import read_corpus

    device = "cuda" if torch.cuda.is_available() else "cpu"
    network = AutoModel.from_pretrained(model, dtype=dtype, add_pooling_layer=False).to(device)
    pipeline = AutoTokenizer.from_pretrained(model).backend_tokenizer

    def padded(rows: list[list[int]], fill: int) -> torch.Tensor:
        array = np.full((len(rows), len(rows[-1])), fill)
        for place, row in zip(array, rows, strict=True):
            place[: len(row)] = row
        return torch.from_numpy(array).to(device, non_blocking=True)

    @torch.inference_mode()
    def embed_into(out: str) -> str:
        Path(out).mkdir()
        texts = read_corpus(corpus, langs, preferred=["devtest"])
        for lang in langs:
            encoded = pipeline.encode_batch_fast(texts[lang][:sentences])
            order, means = np.argsort([len(each) for each in encoded]), []
            for start in range(0, len(order), batch_size):
                rows = [encoded[row] for row in order[start : start + batch_size]]
                tokens = padded([row.ids for row in rows], 0)
                kinds = padded([row.special_tokens_mask for row in rows], 2)
                states = network(tokens, kinds < 2, output_hidden_states=True).hidden_states
                text = (kinds == 0)[:, None].to(network.dtype)
                sums = torch.stack([text @ layer for layer in states])[:, :, 0]
                means.append(sums.float() / (kinds == 0).sum(1, keepdim=True))
            np.save(Path(out, lang), torch.cat(means, 1)[:, np.argsort(order)].cpu().numpy())
        return out

    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        numbers = itertools.count()
        out, seconds = timed(lambda: embed_into(f"{scratch}/{next(numbers)}"), repeats)
        outputs = _sample(out, langs[-1])
    return {"seconds": seconds, "outputs": outputs, "device_peak_bytes": torch_peak_bytes()}


def svcca(folder: Path, repeats: int) -> dict:
    from langdims_jax.typology.batched import Stack, pairs_of

    compiling, (matrices, sets) = watch_compiling(), load_vectors(folder)

    def score() -> list[float]:
        found = {}
        for scores in Stack(matrices, [""] * len(matrices), _VARIANCE).compare(sets):
            found |= scores
        return [found[pair].score for groups in sets for pair in pairs_of(groups)]

    outputs, seconds = timed(score, repeats)
    return {
        "seconds": seconds,
        "compile_seconds": sum(compiling),
        "outputs": outputs,
        "device_peak_bytes": jax_peak_bytes(),
    }


def svcca_peer(folder: Path, repeats: int, kind: str) -> dict:
    """Each mean is decomposed once, and a pair is one product and its singular values.

    `numpy` is float64, and `numpy_threads` gives each core its own matrices. `torch_svd` is the
    same in float32 on a GPU, and `torch_eigh` goes through Gram matrices as langdims does.
    """
    import threadpoolctl

    matrices, sets = load_vectors(folder)
    groups = list(dict.fromkeys(itertools.chain(*sets)))
    pairs = [pair for each in sets for pair in itertools.combinations(each, 2)]
    workers = os.cpu_count() if kind == "numpy_threads" else 1
    xp: Any = np
    if kind.startswith("torch"):
        import torch as xp

    def basis(stack: Any, group: tuple[int, ...]) -> Any:
        x = stack[list(group)].mean(0, dtype=np.float64 if xp is np else None)
        x -= x.mean(0)
        if kind == "torch_eigh":
            energies, right = (each.flip(-1) for each in xp.linalg.eigh(x.T @ x))
            left = x @ right / energies.sqrt()
        else:
            left, values, _ = xp.linalg.svd(x, full_matrices=False)
            energies = values**2
        return left[:, : 1 + int((energies.cumsum(0) < _VARIANCE * energies.sum()).sum())]

    def correlate(first: Any, second: Any) -> float:
        if kind != "torch_eigh":
            return float(xp.linalg.svdvals(first.T @ second).mean())
        cosines = first.T @ second if first.shape[1] < second.shape[1] else second.T @ first
        return float(xp.linalg.eigvalsh(cosines @ cosines.T).clamp(0, 1).sqrt().mean())

    def score() -> list[float]:
        stack = np.asarray(matrices)
        if xp is not np:
            stack = xp.tensor(stack, device="cuda" if xp.cuda.is_available() else "cpu")
        with (
            threadpoolctl.threadpool_limits(1 if workers != 1 else None),
            concurrent.futures.ThreadPoolExecutor(workers) as pool,
        ):
            bases = dict(zip(groups, pool.map(lambda x: basis(stack, x), groups), strict=True))
            return list(pool.map(lambda pair: correlate(*map(bases.get, pair)), pairs))

    outputs, seconds = timed(score, repeats)
    peak = None if xp is np else torch_peak_bytes()
    return {"seconds": seconds, "outputs": outputs, "device_peak_bytes": peak}
