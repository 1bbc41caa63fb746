"""`capture` and `log_probs`, beside transformers and nnsight, all under one added vector.

    python experiments/benchmarks/reading.py --corpus=flores200

`capture` takes each sentence's states at every layer. A four-choice question is a sentence with
its first words, and the choices are its own next words and those of three others.
"""

import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from absl import app, flags
from processes import show, spawn

FLAGS = flags.FLAGS
_LAYER, _CHOICE_WORDS, _KEPT = 10, 3, 20


def make_work(count: int) -> dict:
    import langdims_jax as ld

    texts = ld.read_corpus(FLAGS.corpus, ["en"], split="devtest")["en"][:count]
    words = [text.split() for text in texts]
    endings = [" " + " ".join(each[-_CHOICE_WORDS:]) for each in words]
    prompts = [f"Finish the sentence.\n{' '.join(each[:-_CHOICE_WORDS])}" for each in words]
    choices = [[endings[(n + k) % count] for k in range(4)] for n in range(count)]
    return {"model": FLAGS.model, "texts": texts, "prompts": prompts, "choices": choices}


def vector_of(width: int) -> np.ndarray:
    return np.random.default_rng(0).normal(size=width).astype(np.float32)


def timed(job: Callable[[], list]) -> dict:
    start, found = time.perf_counter(), job()
    seconds = time.perf_counter() - start
    sample = [np.asarray(x)[..., -1, :4] if np.ndim(x) > 1 else x for x in found[:_KEPT]]
    return {"seconds": [seconds], "sample": np.array(sample).tolist()}


def langdims(folder: Path, part: str, dtype: str) -> dict:
    import langdims_jax as ld

    work = json.loads((folder / "work.json").read_text())
    model = ld.load_model(work["model"], dtype=dtype)
    edits = [ld.Add(_LAYER, vector_of(model.config.width))]
    if part == "capture":
        return timed(lambda: ld.capture(model, work["texts"], edits=edits))
    prompts, choices = np.repeat(work["prompts"], 4).tolist(), np.ravel(work["choices"]).tolist()
    return timed(lambda: list(ld.log_probs(model, prompts, choices, edits=edits)))


def pytorch(folder: Path, part: str, dtype: str, batch_size: int, way: str) -> dict:
    """Batches are sorted by length, and logits are taken only where a choice is scored."""
    import torch
    import transformers

    torch.set_grad_enabled(False)
    work = json.loads((folder / "work.json").read_text())
    tokenizer = transformers.AutoTokenizer.from_pretrained(work["model"])
    model = transformers.AutoModelForCausalLM.from_pretrained(work["model"], dtype=dtype)
    body = model.to("cuda" if torch.cuda.is_available() else "cpu").model
    vector = torch.tensor(vector_of(model.config.hidden_size)).to(model.device, model.dtype)
    if way == "nnsight":
        import nnsight

        traced = nnsight.NNsight(body)

    def padded(rows: list[list[int]]) -> torch.Tensor:
        rows = [torch.tensor(row, dtype=torch.long) for row in rows]
        return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).to(model.device)

    def forward(tokens: torch.Tensor, first: int = 1, **options: object) -> tuple[list, object]:
        """Each layer's states if they are wanted, and the output. Edits from position `first`."""
        states, wanted = [], part == "capture"
        if way == "nnsight":
            with traced.trace(tokens, use_cache=False):
                for layer, module in enumerate([traced.embed_tokens, *traced.layers]):
                    if layer == _LAYER:
                        module.output[:, first:] += vector
                    if wanted:
                        states.append(module.output)
                output = traced.output.save()
            return states, output

        def hook(module: torch.nn.Module, _: object, hidden: torch.Tensor) -> None:
            if module is body.layers[_LAYER - 1]:
                hidden[:, first:] += vector
            states.extend([hidden] * wanted)

        hooks = [each.register_forward_hook(hook) for each in (body.embed_tokens, *body.layers)]
        output = body(tokens, **{"use_cache": False} | options)
        for each in hooks:
            each.remove()
        return states, output

    def in_batches(rows: list, run: Callable[[list[int]], list]) -> list:
        order, found = sorted(range(len(rows)), key=lambda n: len(rows[n])), {}
        for start in range(0, len(rows), batch_size):
            found.update(zip(own := order[start : start + batch_size], run(own), strict=True))
        return [found[n] for n in range(len(rows))]

    def capture() -> list:
        rows = tokenizer(work["texts"]).input_ids

        def run(own: list[int]) -> list:
            states = (
                torch.stack(forward(padded([rows[n] for n in own]))[0], 1).float().cpu().numpy()
            )
            return [x[:, : len(rows[n])] for n, x in zip(own, states, strict=True)]

        return in_batches(rows, run)

    def scores(hidden: list[torch.Tensor], targets: list[list[int]]) -> list[float]:
        logits = model.lm_head(torch.cat(hidden)).float()
        wanted = torch.tensor([token for row in targets for token in row], device=model.device)
        losses = torch.nn.functional.cross_entropy(logits, wanted, reduction="none")
        return [-float(x.sum()) for x in losses.cpu().split(list(map(len, targets)))]

    def log_probs() -> list:
        heads = tokenizer(work["prompts"]).input_ids
        pairs = zip(work["prompts"], work["choices"], strict=True)
        wholes = tokenizer([prompt + x for prompt, own in pairs for x in own]).input_ids
        tails = [whole[len(heads[n // 4]) :] for n, whole in enumerate(wholes)]

        def run_whole(own: list[int]) -> list:
            last = forward(padded([wholes[n][:-1] for n in own]))[1].last_hidden_state
            spans = [
                x[len(heads[n // 4]) - 1 : len(wholes[n]) - 1]
                for n, x in zip(own, last, strict=True)
            ]
            return scores(spans, [tails[n] for n in own])

        def run_cached(own: list[int]) -> list:
            """The questions once, and then their choices on copies of the cache."""
            lengths = torch.tensor([len(heads[n]) for n in own], device=model.device)
            output = forward(tokens := padded([heads[n] for n in own]), use_cache=True)[1]
            cache = next(x for x in output.values() if isinstance(x, transformers.Cache))
            cache.batch_repeat_interleave(4)
            chosen = [tails[4 * n + k] for n in own for k in range(4)]
            rest, ends = padded([x[:-1] for x in chosen]), lengths.repeat_interleave(4)[:, None]
            at = torch.arange(tokens.shape[1] + rest.shape[1], device=model.device)
            mask, positions = (at < ends) | (at >= tokens.shape[1]), ends + at[: rest.shape[1]]
            how = {"cache": cache, "attention_mask": mask, "position_ids": positions}
            last = forward(rest, 0, use_cache=True, **how)[1].last_hidden_state
            firsts = output.last_hidden_state[range(len(own)), lengths - 1]
            spans = [
                torch.cat([firsts[n // 4, None], last[n, : len(x) - 1]])
                for n, x in enumerate(chosen)
            ]
            return np.reshape(scores(spans, chosen), (-1, 4)).tolist()

        if way == "cached":
            return np.ravel(in_batches(heads, run_cached)).tolist()
        return in_batches(wholes, run_whole)

    return timed(capture if part == "capture" else log_probs)


def main(_: list[str]) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch)).joinpath("work.json").write_text(
            json.dumps(make_work(FLAGS.count))
        )
        for part in FLAGS.parts:
            print(f"{part}, {FLAGS.count} texts, {FLAGS.dtype}")
            job = {
                "folder": folder,
                "cache": f"{scratch}/{part}",
                "part": part,
                "dtype": FLAGS.dtype,
            }
            show("langdims, empty caches", spawn("reading.langdims", **job))
            ours = show("langdims", spawn("reading.langdims", **job))
            for way in (x for x in FLAGS.peers if (x, part) != ("cached", "capture")):
                for size in map(int, FLAGS.peer_batch_sizes):
                    peer = spawn("reading.pytorch", **job, batch_size=size, way=way)
                    show(f"{way}, batch {size}", peer)
                    gap = abs(np.subtract(ours["sample"], peer["sample"])).max()
                    print(
                        f"    job {peer['seconds'][0] / ours['seconds'][0]:.2f}x, whole process "
                        f"{peer['process'] / ours['process']:.2f}x; largest difference "
                        f"{gap / np.abs(peer['sample']).max():.0e} of the largest value",
                        flush=True,
                    )


if __name__ == "__main__":
    flags.DEFINE_string("model", "HuggingFaceTB/SmolLM2-135M-Instruct", "A Hub id or a folder.")
    flags.DEFINE_string("corpus", "flores200", "FLORES-200, by name or as a folder.")
    flags.DEFINE_string("dtype", "float32", "The precision of every side.")
    flags.DEFINE_integer("count", 1000, "How many sentences, and questions.")
    flags.DEFINE_list("parts", "capture,log_probs", "Which to measure.")
    flags.DEFINE_list("peers", "transformers,cached,nnsight", "cached reads each question once.")
    flags.DEFINE_list("peer_batch_sizes", "16,64", "Each peer runs at each.")
    app.run(main)
