"""Counts the work that the real scheduler asks of an accelerator. No model runs.

    python experiments/benchmarks/schedule.py

Each job prints a line of JSON, at the depth of a 7B model:

- `tokens_paid_per_real`: the sizes of all steps, over the tokens that had to be computed. So it
  counts padding, tokens that are read again after a pre-emption, and steps past an output's end.
  A step that skips layers counts for those that it runs.
- `keys_read_per_live`: the keys that the kernel fetches for each tile of queries, over those that
  the tile can see. `decode_keys_read_per_live` is the same for decoding rows alone.
"""

import collections
import json
import types
from typing import Any

import jax.numpy as jnp
import numpy as np
from absl import app, flags, logging

from langdims_jax.hardware.devices import local_mesh
from langdims_jax.hardware.step_sizes import step_sizes_for
from langdims_jax.runtime.decoding import Decoding
from langdims_jax.runtime.generate.branching import scheduler_for
from langdims_jax.runtime.generate.requests import Request
from langdims_jax.runtime.kv_cache import CachingRunner
from langdims_jax.runtime.paged_attention import gpu, tpu
from langdims_jax.runtime.steps import Runs, Step

FLAGS = flags.FLAGS
flags.DEFINE_enum("kernel", "gpu", ["gpu", "tpu"], "Whose reads are counted.")
flags.DEFINE_list("jobs", "roomy,tight,sweep,long,chat", "Which jobs to count.")
_LAYERS, _GROUP, _END = 32, 4, 1
Job = tuple[list[Request], list[int], int]  # with each output's length, and the cache's slots


class CountingRunner(CachingRunner):
    """Stands for a model whose sequences end at the given positions."""

    span, is_tiled, outruns_host = 8, False, False
    config = types.SimpleNamespace(layers=_LAYERS, context=16384)

    def __init__(self, lasts: np.ndarray, slots: int) -> None:
        dtype = jnp.dtype("bfloat16")
        super().__init__(
            [None], [(1, 1)], local_mesh(1), dtype, step_sizes_for(dtype, FLAGS.kernel)
        )
        self._slots, self._lasts = slots, lasts
        self.counts, self.shapes = collections.Counter(), set()
        self._reached = np.zeros(len(lasts), int)  # how far each request has ever been computed

    def _room(self) -> float:
        return self._slots * self.slot_bytes[0]

    def compile_ahead(self, *_: Any) -> None:
        """There are no programs."""

    def put(self, tree: Any) -> Any:
        return tree

    def forward(self, cache: Any, step: Step, edit: Any, latest: Any, graft: Any = None) -> list:
        share = 1 - (graft.stage * self.span / _LAYERS if graft else 0)
        layout, real = step.layout(0), step.parts.lengths > 0
        lengths, counts = layout.lengths[real], layout.counts[real]
        read, live, decodes = _keys(step, lengths - counts, counts)
        self.shapes.add(step.shape)
        self.counts.update(
            steps=1,
            paid=share * step.shape.tokens,
            computed=share * counts.sum(),
            read=share * read.sum(),
            live=share * live.sum(),
            decode_read=read[decodes].sum(),
            decode_live=live[decodes].sum(),
        )
        return [None] * (_LAYERS // self.span + 1)

    def run(self, cache: Any, steps: list[Step], edit: Any, choosing: Any, rows: int) -> Any:
        (step,) = steps
        self.forward(cache, step, edit, None)
        return jnp.asarray(np.where(self._has_ended, _END, 2)[None, :rows]) if rows else None

    def note(self, requests: np.ndarray, runs: Runs) -> None:
        """Sees whose tokens the next step holds. The steps of a sweep's waves are not shown."""
        lasts = self._lasts[requests]
        needed = np.minimum(runs.ends, lasts) - np.maximum(runs.starts, self._reached[requests])
        self.counts["wasted"] += (runs.counts - np.maximum(needed, 0)).sum()
        self._reached[requests] = np.maximum(self._reached[requests], runs.ends)
        self._has_ended = runs.ends >= lasts


def _keys(step: Step, starts: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, ...]:
    """For each tile: the keys that are read, those that are live, and whether it decodes."""
    page, is_gpu = step.shape.page, FLAGS.kernel == "gpu"
    size = gpu.ROWS // _GROUP if is_gpu else tpu.QUERIES
    # The GPU's tiles start with their run, and the TPU's at fixed places in the step.
    skew = np.zeros_like(counts) if is_gpu else (np.cumsum(counts) - counts) % size
    runs, numbers = Runs(np.arange(len(counts)), 0 * counts, -(-(skew + counts) // size)).cells()
    live = starts[runs] + np.minimum((numbers + 1) * size - skew[runs], counts[runs])
    block = page if is_gpu else page * tpu.pages_per_block(step.shape.width, page)
    reach = live if is_gpu else (starts + counts)[runs]
    return -(-reach // block) * block, live, counts[runs] == 1


def make_job(name: str) -> Job:
    rng = np.random.default_rng(0)

    def prompts(lengths: np.ndarray) -> list[list[int]]:
        return [
            [*range(16), *rng.integers(32000, size=int(n)).tolist(), *range(4)] for n in lengths
        ]

    if name == "long":
        requests = [Request(x, 256, (0, 1)) for x in prompts(rng.uniform(2000, 8000, 128))]
        return requests, rng.integers(20, 256, 128).tolist(), 400_000
    if name == "chat":
        lengths = np.minimum(2 + rng.lognormal(np.log(150), 1, 1024), 2048).astype(int).tolist()
        texts = prompts(rng.lognormal(np.log(40), 0.9, 1024))
        return [Request(x, 2048, (0, 1)) for x in texts], lengths, 100_000
    cells = 64 if name == "sweep" else 1
    sentences = rng.lognormal(np.log(29), 0.35, 2048 // cells)
    lengths = np.minimum(sentences.repeat(cells) * rng.lognormal(np.log(1.3), 0.25, 2048), 128)
    lengths[19::20] = 128
    requests = [
        Request(x, 128, (0, 1 + cell), fork=12 + 2 * (cell % 8))
        for x in prompts(sentences)
        for cell in range(cells)
    ]
    return requests, lengths.astype(int).tolist(), 20_000 if name == "tight" else 400_000


def count(name: str) -> dict[str, Any]:
    requests, lengths, slots = make_job(name)
    runner = CountingRunner(np.add([len(x.prompt) - 1 for x in requests], lengths), slots)
    stops = types.SimpleNamespace(
        end_tokens={_END}, may_end=lambda x: x == _END, reached=lambda _: False, text=str
    )
    scheduler = scheduler_for(runner, requests, Decoding(), stops, None, None)
    launch = scheduler._launch
    scheduler._launch = lambda x: runner.note(scheduler.request[x.runs.seats], x.runs) or launch(x)
    assert len(list(scheduler.run())) == len(requests)
    counts = runner.counts
    return {
        "job": name,
        "tokens_paid_per_real": round(counts["paid"] / (counts["computed"] - counts["wasted"]), 3),
        "keys_read_per_live": round(counts["read"] / counts["live"], 3),
        "decode_keys_read_per_live": round(counts["decode_read"] / counts["decode_live"], 3),
        "steps": counts["steps"],
        "shapes": len(runner.shapes),
    }


def main(_: list[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    for name in FLAGS.jobs:
        print(json.dumps(count(name)), flush=True)


if __name__ == "__main__":
    app.run(main)
