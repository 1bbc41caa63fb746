"""A decoder: its two ends, and its blocks between them."""

import math

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int
from numpy.typing import ArrayLike

from langdims_jax.errors import InputError
from langdims_jax.models.attention import as_rows
from langdims_jax.models.decoder.blocks import Block, DenseState, TokenInputs, norm_for
from langdims_jax.models.decoder.config import DecoderConfig
from langdims_jax.models.decoder.rotary import rotation
from langdims_jax.models.layers import parameter, project, soft_cap
from langdims_jax.models.sites import Hidden

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"


class DecoderEnds(nnx.Module):
    """Both ends of the decoder: tokens to states, and states to logits."""

    def __init__(self, config: DecoderConfig, has_head: bool, shards: int) -> None:
        self.config = config
        # Split by vocabulary, each device keeps its own logits. An odd one is split by width.
        shape, axis = (config.vocab_size, config.width), int(config.vocab_size % shards > 0)
        self.embedding = parameter({EMBEDDING: shape}, axis)
        self.head = parameter({HEAD: shape}, axis) if has_head else None
        self.norm = norm_for("model.norm", config)
        if units := config.layers * config.layer_input_width:
            table = {"model.embed_tokens_per_layer.weight": (config.vocab_size, units)}
            self.layer_embedding = parameter(table, axis)
            self.to_layers = parameter(
                {"model.per_layer_model_projection.weight": (units, config.width)}
            )
            size = config.layer_input_width
            self.layer_norm = norm_for("model.per_layer_projection_norm", config, size)

    def embed(self, tokens: Int[Array, " tokens"], positions: Int[Array, " tokens"]) -> DenseState:
        config, rope, embedded, factor = self.config, self.config.rope, None, None
        rows = self.embedding[...][tokens].astype(jnp.float32)
        if size := config.layer_input_width:
            shape = len(tokens), config.layers, size
            projected = self.layer_norm(project(rows, self.to_layers[...]).reshape(shape))
            own = self.layer_embedding[...][tokens].astype(jnp.float32).reshape(shape)
            embedded = (projected + own * math.sqrt(size)) / math.sqrt(2)
        if config.query_growth:
            contexts = positions[:, None, None] // rope.original_max_position_embeddings
            factor = 1 + config.query_growth * jnp.log1p(contexts)
        sizes = {config.is_windowed(n): config.of_block(n).head_dim for n in range(config.layers)}
        ropes = {near: near and config.window_rope or rope for near in sorted(sizes)}
        kinds = dict.fromkeys((each, sizes[near]) for near, each in ropes.items())
        inputs = TokenInputs([rotation(positions, *kind) for kind in kinds], factor, embedded)
        return DenseState(rows * (math.sqrt(config.width) if config.gemma_block else 1), inputs, {})

    def logits(self, hidden: Hidden) -> Float[Array, "tokens vocab"]:
        if self.head is None and not self.config.tied_embeddings:
            raise InputError(f"This model has no {HEAD}, so it gives states but no tokens.")
        head = self.embedding if self.head is None else self.head
        logits = project(self.norm(hidden), head[...]) * self.config.logit_scale
        return soft_cap(logits, self.config.logit_cap)


class Decoder(nnx.Module):
    """The runtime calls the parts itself, with its own attention and one program for all layers."""

    def __init__(self, config: DecoderConfig, has_head: bool, shards: int = 1) -> None:
        self.config = config
        self.ends = DecoderEnds(config, has_head, shards)
        self.blocks = nnx.List(
            [Block(f"model.layers.{n}", config.of_block(n), shards) for n in range(config.layers)]
        )

    def __call__(
        self, tokens: Int[ArrayLike, "*batch length"], mask: ArrayLike | None = None
    ) -> Float[Array, "*batch length vocab"]:
        """The logits after each token. `mask` is false for padding, on either side."""
        rows, positions, owners = as_rows(tokens, mask)
        state = self.ends.embed(rows.ravel(), jnp.ravel(positions))
        visible = owners[:, :, None] == owners[:, None]
        for layer, block in enumerate(self.blocks, 1):
            state = block.without_cache(layer, state, positions, visible)
        return self.ends.logits(state.hidden).reshape(*np.shape(tokens), -1)
