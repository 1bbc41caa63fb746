"""Compiles large models from abstract shapes on simulated devices, and lowers them for a TPU.

    python experiments/benchmarks/scale.py

The programs are the ones that a TPU would run, but the compiler is the CPU's. That one widens
bfloat16 weights for its products, which inflates the scratch memory.
"""

import json
import math
import re
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import workload
from absl import app, flags, logging
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from langdims_jax.finetune.data.batches import Batch
from langdims_jax.finetune.optimiser import Optimiser
from langdims_jax.finetune.training import Training
from langdims_jax.hardware.devices import make_mesh
from langdims_jax.hardware.mesh_shape import MeshShape, parse_mesh
from langdims_jax.models.attention import KeyValues
from langdims_jax.models.decoder.config import parse_config
from langdims_jax.models.decoder.network import Decoder
from langdims_jax.models.t5.config import parse_t5_config
from langdims_jax.models.t5.network import TokenGrid
from langdims_jax.models.t5.weights import Blueprint
from langdims_jax.runtime.decoding import PAPER_DECODING
from langdims_jax.runtime.model_runner import Draw, ModelRunner
from langdims_jax.runtime.paged_attention import storage_type
from langdims_jax.runtime.sampling import Sampler
from langdims_jax.runtime.steps import TokenSequence, pack
from langdims_jax.steering.edits import build_edit

FLAGS = flags.FLAGS
flags.DEFINE_list(
    "jobs",
    "llama-2-13b:1x8,llama-2-13b:8x4,llama-2-70b:1x8,llama-2-70b:2x16,llama-2-70b:1x32,"
    "mt5-base:1x8,mt5-base:1x32",
    "Each is a model and a mesh.",
)
flags.DEFINE_integer("rows", 64, "Rows of a decode step, and pairs of a training step.")
_BFLOAT16, _ROW_TOKENS = jnp.dtype("bfloat16"), 192
_COLLECTIVE = re.compile(r"= (.*?) (all-gather|all-reduce|all-to-all|collective-permute)[-\w]*\(")
_MT5_BASE = {"model_type": "mt5", "vocab_size": 250112, "d_kv": 64, **workload.T5_SHAPES["base"]}


def shard_bytes(tree: Any) -> int:
    leaves = jax.tree.leaves(tree)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)


def compiled(program: Any, *arguments: Any) -> tuple[Any, dict[str, int]]:
    """The program's abstract results, its scratch bytes, and each collective's most elements."""
    traced = program.trace(*arguments)
    traced.lower(lowering_platforms=("tpu",))
    executable = traced.lower().compile()
    facts = {"scratch": executable.memory_analysis().temp_size_in_bytes}
    for shapes, kind in _COLLECTIVE.findall(executable.as_text()):
        sizes = (math.prod(json.loads(shape)) for shape in re.findall(r"\[[\d,]*\]", shapes))
        facts[kind] = max(facts.get(kind, 0), *sizes)
    results = jax.tree.map(
        lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
        traced.out_info,
        executable.output_shardings,
    )
    return results, facts


def generation(name: str, shape: MeshShape) -> dict[str, int]:
    """A steered prefill step and decode step. Copies are alike, so one is compiled."""
    whole, config = make_mesh(shape), parse_config(workload.llama_config(name))
    mesh = Mesh(whole.devices[:1], whole.axis_names)
    decoder = jax.tree.map(lambda x: x.abstract(_BFLOAT16, mesh), Decoder(config, True, mesh.size))
    runner, (edit, _) = ModelRunner(decoder, mesh, _BFLOAT16), build_edit(config, [])
    slots, rows, sizes = FLAGS.rows * _ROW_TOKENS, FLAGS.rows, runner.sizes
    stored = jax.ShapeDtypeStruct(
        (slots, config.stored_heads(mesh.size), config.head_dim),
        storage_type(_BFLOAT16),
        sharding=NamedSharding(mesh, PartitionSpec(None, "model")),
    )
    ends, tokens = runner._ends, np.zeros(slots, np.int32)

    def step_of(count: int, size: int, tile: int) -> list[dict[str, int]]:
        sequence = TokenSequence(*np.ones((3, _ROW_TOKENS), np.int32), _ROW_TOKENS - count)
        step = pack([(sequence, count)], size, tile, sizes, runner.key_bytes)
        (hidden, angles, _), embedding = compiled(runner._embed, ends, tokens, step, edit)
        layers = [KeyValues(stored, stored)] * runner.span
        stage = runner._stages[0], layers, hidden, angles, step, edit, np.int32(0), ()
        facts = [embedding, compiled(runner._stage, *stage)[1]]
        if tile == 1:
            draw = Draw(np.zeros(rows, np.int32), np.zeros((rows, 2), np.uint32))
            sampling = ends, tokens, step, hidden, Sampler.of(PAPER_DECODING), draw
            facts.append(compiled(runner._sample, *sampling)[1])
        return facts

    prefill, decode = step_of(128, sizes.prefill[-1], sizes.tile), step_of(1, rows, 1)
    return {
        "weights": shard_bytes(decoder),
        "cache": 2 * config.layers * shard_bytes(stored),
        **{key: max(each.get(key, 0) for each in decode) for each in decode for key in each},
        "scratch": max(each["scratch"] for each in prefill + decode),
        "smallest_matrix": config.width * config.kv_heads * config.head_dim,
    }


def training(shape: MeshShape) -> dict[str, int]:
    """Every pair has 50 tokens a side, and every embedding is trained."""
    config, mesh = parse_t5_config(_MT5_BASE), make_mesh(shape)
    blueprint, used = Blueprint(config, True, shape.model), np.arange(config.vocab_size)
    optimiser = Optimiser(blueprint, Training(batch_size=FLAGS.rows), 1000, _BFLOAT16, mesh, used)
    cells = np.zeros((1, mesh.size, -(-FLAGS.rows // mesh.size), 50), np.int32)
    flat = cells.reshape(1, mesh.size, -1)
    grid, state = TokenGrid(flat, flat, cells, cells), optimiser.abstract_state
    batch = optimiser.put(Batch(grid, grid, flat, flat.astype(np.float32)))
    _, facts = compiled(optimiser.step, state, batch, 0)
    return {"weights": shard_bytes(state.weights), "moments": shard_bytes(state.moments), **facts}


def main(_: list[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 32)
    for name, _, mesh in (job.partition(":") for job in FLAGS.jobs):
        with mock.patch("jax.default_backend", return_value="tpu"):
            shape = parse_mesh(mesh)
            facts = training(shape) if name == "mt5-base" else generation(name, shape)
        print(json.dumps({"model": name, "mesh": mesh, **facts}), flush=True)


if __name__ == "__main__":
    app.run(main)
