"""Between a T5's checkpoint tensors and its arrays, in both directions."""

import itertools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from langdims_jax.models.loading.tensors import Tensors
from langdims_jax.models.loading.weights import Weight
from langdims_jax.models.t5.config import T5Config
from langdims_jax.models.t5.network import EMBEDDING, HEAD, T5, T5Block, T5Ends

Arrays = dict[str, Any]
"""A model's arrays, each under the name of the first tensor that it holds."""


class Blueprint:
    def __init__(self, config: T5Config, has_head: bool, shards: int = 1) -> None:
        """Matrices are split by their columns, where `shards` divides those."""

        def merged(side: str, depth: int) -> T5Block:
            blocks = [T5Block(side, index, config) for index in range(depth)]
            weights = [
                Weight({name: shape for each in layers for name, shape in each.shapes.items()})
                for layers in zip(*map(jax.tree.leaves, blocks), strict=True)
            ]
            return jax.tree.unflatten(jax.tree.structure(blocks[0]), weights)

        depths = {"encoder": config.layers, "decoder": config.decoder_layers}
        ends, sides = T5Ends(config, has_head), list(itertools.starmap(merged, depths.items()))
        leaves, self._structure = jax.tree.flatten(T5(ends, *sides))
        self.config = config
        self.weights: dict[str, Weight] = {}
        for weight in leaves:
            name, shape = next(iter(weight.shapes.items()))
            is_split = len(shape) == 2 and shape[1] % shards == 0
            self.weights[name] = Weight(weight.shapes, 1 if is_split else None)
        stacked = (next(iter(weight.shapes)) for weight in jax.tree.leaves(sides))
        self._depths = {name: depths[name.partition(".")[0]] for name in stacked}

    def by_layer(self, loaded: Arrays) -> Arrays:
        """Gives the blocks' arrays, which load end to end, their axis of layers."""
        for name, depth in self._depths.items():
            loaded[name] = loaded[name].reshape(depth, -1, *loaded[name].shape[1:])
        return loaded

    def zeros(self) -> Arrays:
        def joined(weight: Weight) -> jax.Array:
            return jnp.concatenate([jnp.zeros(shape) for shape in weight.shapes.values()])

        return self.by_layer({name: joined(weight) for name, weight in self.weights.items()})

    def model(self, arrays: Mapping[str, Any]) -> T5:
        return jax.tree.unflatten(self._structure, [arrays[name] for name in self.weights])

    def tensors(self, arrays: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """As a checkpoint holds them."""
        tensors: dict[str, np.ndarray] = {}
        for name, weight in self.weights.items():
            parts = np.asarray(arrays[name]).reshape(-1, *weight.shapes[name])
            tensors |= dict(zip(weight.shapes, parts, strict=True))
        return tensors


def t5_tensors(stored: Tensors) -> Tensors:
    """Without the copies of the embedding. Whether the head is one is decided from the tensors,
    since transformers 5 writes `tie_word_embeddings: true` for every T5."""

    def rename(name: str) -> str | None:
        if "EncDecAttention.relative_attention_bias" in name:  # in old files, and never used
            return None
        return EMBEDDING if name.endswith("embed_tokens.weight") else name

    tensors = stored.renamed(rename)
    if {HEAD, EMBEDDING} <= tensors.shapes.keys():
        head, embedding = map(tensors.read, (HEAD, EMBEDDING))
        if np.array_equal(head[:8], embedding[:8]) and np.array_equal(head, embedding):
            return tensors.renamed(lambda name: None if name == HEAD else name)
    return tensors
