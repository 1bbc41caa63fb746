"""Compiles large models from abstract shapes on simulated devices, and lowers them for a TPU.

    python experiments/benchmarks/scale.py

What is lowered is what a TPU would run. What is compiled has plain attention in place of the TPU's
kernel, and the CPU's compiler widens bfloat16 weights. Both inflate the scratch memory.
"""

import itertools
import json
from typing import Any

import jax
import numpy as np
import workload
from absl import app, flags, logging
from abstract_steps import BFLOAT16, AbstractRunner, as_if_on, facts_of, shard_bytes
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, Mesh

from langdims_jax.finetune.data.batches import Batch
from langdims_jax.finetune.optimiser import Optimiser
from langdims_jax.finetune.training import Training
from langdims_jax.hardware.devices import AXES, make_mesh
from langdims_jax.hardware.mesh_shape import MeshShape, parse_mesh
from langdims_jax.models.t5.config import parse_t5_config
from langdims_jax.models.t5.network import TokenGrid
from langdims_jax.models.t5.weights import Blueprint
from langdims_jax.runtime.kv_cache import KVCache

FLAGS = flags.FLAGS
flags.DEFINE_list(
    "jobs",
    "llama-2-13b:1x8,llama-2-13b:8x4,llama-2-70b:1x8,llama-2-70b:2x16,llama-2-70b:1x32,"
    "mt5-base:1x8,mt5-base:1x32",
    "Each is a model and a mesh.",
)
flags.DEFINE_integer("rows", 64, "Rows of a decode step, and pairs of a training step.")
_ROW_TOKENS, _TPU = 192, AbstractDevice("TPU v5 lite", 1, "tpu")
_MT5_BASE = {"model_type": "mt5", "vocab_size": 250112, "d_kv": 64, **workload.T5_SHAPES["base"]}


def _steps(name: str, mesh: Any, kernel_works: bool) -> tuple[AbstractRunner, KVCache, list]:
    with as_if_on("tpu", kernel_works):
        runner = AbstractRunner(name, mesh)
        cache = runner.borrow_cache([_ROW_TOKENS] * FLAGS.rows)
        largest = runner.calls(cache, runner.sizes.prefill[-1], prompt=128)
        return runner, cache, [runner.calls(cache, FLAGS.rows), largest]


def generation(name: str, shape: MeshShape) -> dict[str, int]:
    """A steered decode step, and the largest step. Copies are alike, so one is compiled."""
    tpus = AbstractMesh((1, shape.model), AXES, (AxisType.Auto,) * 2, abstract_device=_TPU)
    for call in itertools.chain(*_steps(name, tpus, kernel_works=True)[-1]):
        call.lower(lowering_platforms=("tpu",))
    runner, cache, steps = _steps(
        name, Mesh(make_mesh(shape).devices[:1], AXES), kernel_works=False
    )
    decode, largest = ([call.lower().compile() for call in calls] for calls in steps)
    config = runner.config
    return {
        "weights": shard_bytes(runner.decoder),
        "cache": shard_bytes(cache.layers),
        **facts_of(decode),
        "scratch": facts_of(decode + largest)["scratch"],
        "smallest_matrix": config.width * config.kv_heads * config.head_dim,
    }


def training(shape: MeshShape) -> dict[str, int]:
    """Every pair has 50 tokens a side, and every embedding is trained."""
    config, mesh = parse_t5_config(_MT5_BASE), make_mesh(shape)
    blueprint, used = Blueprint(config, True, shape.model), np.arange(config.vocab_size)
    optimiser = Optimiser(blueprint, Training(batch_size=FLAGS.rows), 1000, BFLOAT16, mesh, used)
    cells = np.zeros((1, mesh.size, -(-FLAGS.rows // mesh.size), 50), np.int32)
    flat = cells.reshape(1, mesh.size, -1)
    grid, state = TokenGrid(flat, flat, cells, cells), optimiser.abstract_state
    batch = optimiser.put(Batch(grid, grid, flat, flat.astype(np.float32)))
    traced = optimiser.step.trace(state, batch, 0)
    traced.lower(lowering_platforms=("tpu",))
    facts = facts_of([traced.lower().compile()])
    return {"weights": shard_bytes(state.weights), "moments": shard_bytes(state.moments), **facts}


def main(_: list[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 32)
    for name, _, mesh in (job.partition(":") for job in FLAGS.jobs):
        with as_if_on("tpu"):
            shape = parse_mesh(mesh)
            facts = training(shape) if name == "mt5-base" else generation(name, shape)
        print(json.dumps({"model": name, "mesh": mesh, **facts}), flush=True)


if __name__ == "__main__":
    app.run(main)
