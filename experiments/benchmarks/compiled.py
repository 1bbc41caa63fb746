"""Compiles decode steps for an H100 on a machine without one, and reads what they move.

    pip install --target cuda "jax-cuda13-plugin[with-cuda]==VERSION"   # that of jaxlib
    PYTHONPATH=cuda python experiments/benchmarks/compiled.py --gpu=h100_sxm.txtpb

XLA's source has that file in xla/backends/gpu/target_config/specs. Each step prints a line of JSON,
with sizes for one device:

- `bytes_moved`: the inputs and outputs of every kernel. Of the cache, that is the live keys and
  values and the new ones; of a table, the rows that are looked up.
- `bytes_needed`: the weights, and the live keys and values.
- `cache_readers`: the kinds of kernel that are given the cache. A gather or a copy would show here.
- `scratch`, and the most elements in each kind of collective, beside the number of `logits`.
"""

import json
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import jax
from absl import app, flags, logging
from abstract_steps import AbstractRunner, as_if_on, facts_of, shard_bytes
from jax.experimental import topologies
from jax.sharding import Mesh

from langdims_jax.hardware.devices import AXES

FLAGS = flags.FLAGS
flags.DEFINE_string("gpu", None, "XLA's description of the GPU.", required=True)
flags.DEFINE_list("shapes", "llama-2-7b,llama-3-8b,aya-23-8b,gemma-2-9b", "The models.")
flags.DEFINE_list("steps", "1x256x128,1x16x4096,8x256x128", "Devices, rows and keys of each.")
_ARRAY = re.compile(r"\b(pred|[a-z]+\d+)\[([\d,]*)\]")
_INSTRUCTION = re.compile(r"^\s*(?:ROOT )?%(\S+) = (.*?) ([a-z-]+)\((.*?)\)(.*)", re.MULTILINE)
_FREE = {"parameter", "constant", "bitcast", "tuple", "get-tuple-element", "all-reduce-done"}


class Kernel(NamedTuple):
    kind: str
    inputs: list[int]  # bytes
    outputs: list[int]


def kernels_of(program: str) -> Iterator[Kernel]:
    bodies = dict(re.findall(r"^%(\S+) [^\n]*{\n(.*?)^}", program, re.MULTILINE | re.DOTALL))
    sizes: dict[str, list[int]] = {}
    for name, shape, kind, operands, rest in _INSTRUCTION.findall(program.partition("\nENTRY")[2]):
        sizes[name] = [
            math.prod(json.loads(f"[{dimensions}]")) * int(re.sub(r"\D", "", number) or 8) // 8
            for number, dimensions in _ARRAY.findall(shape)
        ]
        if kind not in _FREE:
            body = "".join(bodies[each] for each in re.findall(r"calls=%([^\s,]+)", rest)) + rest
            marks = (x for x in ("mosaic_gpu", " scatter(", " gather(") if x in body)
            inputs = [n for each in set(re.findall(r"%([^\s,]+)", operands)) for n in sizes[each]]
            yield Kernel(next(marks, kind).strip(" ("), inputs, sizes[name])


def step(name: str, mesh: Mesh, rows: int, keys: int) -> dict:
    runner = AbstractRunner(name, mesh)
    cache = runner.borrow_cache([keys] * rows)
    programs = [call.lower().compile() for call in runner.calls(cache, rows)]
    layer, readers = shard_bytes(cache.layers[0]), set()
    moved = live = rows * keys * sum(runner.slot_bytes) // mesh.size
    for kind, inputs, outputs in (x for each in programs for x in kernels_of(each.as_text())):
        if layer in inputs + outputs:
            readers.add(kind)
            inputs, outputs = ([n for n in each if n != layer] for each in (inputs, outputs))
            moved += (kind == "scatter") * rows * runner.slot_bytes[0] // mesh.size
        if kind == "gather":
            inputs = [min(n, 2 * sum(outputs)) for n in inputs]
        moved += sum(inputs + outputs)
    ends = runner.decoder.ends
    lookup = 0 if ends.head is None else shard_bytes(ends.embedding)
    return {
        "bytes_moved": moved,
        "bytes_needed": shard_bytes(runner.decoder) - lookup + live,
        "cache_readers": sorted(readers),
        **facts_of(programs),
        "logits": rows * config.vocab_size,
    }


def main(_: list[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"
    jax.config.update("jax_platforms", "cpu")
    jax.devices()  # which loads the plugin
    target = topologies.get_topology_desc(
        platform="cuda", target_config=Path(FLAGS.gpu).read_text(), topology="1x1x8"
    )
    for name in FLAGS.shapes:
        for devices, rows, keys in (map(int, each.split("x")) for each in FLAGS.steps):
            with as_if_on("gpu"):
                facts = step(name, Mesh([target.devices[:devices]], AXES), rows, keys)
            sizes = {"model": name, "devices": devices, "rows": rows, "keys": keys}
            print(json.dumps(sizes | facts), flush=True)


if __name__ == "__main__":
    app.run(main)
