"""A decoder's steps, traced for a device that is not there, and what their programs exchange."""

import contextlib
import json
import math
import re
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import workload
from jax.sharding import Mesh

from langdims_jax.models.decoder.network import Decoder
from langdims_jax.models.decoder.parsing import parse_config
from langdims_jax.runtime.decoding import PAPER_DECODING
from langdims_jax.runtime.kv_cache import KVCache
from langdims_jax.runtime.model_runner import Choosing, ModelRunner
from langdims_jax.runtime.sampling import Sampler
from langdims_jax.steering.edits import build_edit

BFLOAT16 = jnp.dtype("bfloat16")
_COLLECTIVE = re.compile(r"= (.*?) (all-gather|all-reduce|all-to-all|collective-permute)[-\w]*\(")


@contextlib.contextmanager
def as_if_on(backend: str, kernel_works: bool = True) -> Iterator[None]:
    """Takes that backend's step sizes and kernels, which cannot check themselves here."""
    with (
        mock.patch("jax.default_backend", return_value=backend),
        mock.patch(
            "langdims_jax.runtime.paged_attention.kernels.agrees", return_value=kernel_works
        ),
    ):
        yield


class AbstractRunner(ModelRunner):
    """It has shapes in place of arrays, and all the memory that it asks for."""

    def __init__(self, name: str, mesh: Mesh) -> None:
        config = parse_config(workload.config_of(name))
        blueprint = Decoder(config, not config.tied_embeddings, mesh.size)
        outline = jax.tree.map(lambda x: x.abstract(BFLOAT16, mesh), blueprint)
        super().__init__(outline, lambda: outline, mesh, BFLOAT16)

    def put(self, tree: Any) -> Any:
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=self._everywhere), tree
        )

    def _room(self) -> float:
        return math.inf

    def _allocate(self, *shape: int) -> Any:
        return jax.ShapeDtypeStruct(shape, BFLOAT16, sharding=self._by_head)

    def calls(self, cache: KVCache, tokens: int, prompt: int = 0) -> list[jax.stages.Traced]:
        """Those of a steered step, with the paper's decoding."""
        job = build_edit(self.config, [])[0], Sampler.of(PAPER_DECODING), np.zeros(1024, np.int32)
        edit, *choosing = self.put(job)
        shape = self.shape_of(cache, tokens, prompt=prompt)
        return self.trace(cache, shape, edit, Choosing(*choosing))


def shard_bytes(tree: Any) -> int:
    leaves = jax.tree.leaves(tree)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)


def facts_of(programs: list[jax.stages.Compiled]) -> dict[str, int]:
    """The most scratch bytes, and the most elements in each kind of collective."""
    facts = {"scratch": max(x.memory_analysis().temp_size_in_bytes for x in programs)}
    for shapes, kind in _COLLECTIVE.findall("".join(x.as_text() for x in programs)):
        sizes = (math.prod(json.loads(shape)) for shape in re.findall(r"\[[\d,]*\]", shapes))
        facts[kind] = max(facts.get(kind, 0), *sizes)
    return facts
