"""One decoder for Llama, Mistral, Qwen, Cohere and Gemma. Layers name their checkpoint tensors."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int
from numpy.typing import ArrayLike

from langdims_jax.errors import InputError
from langdims_jax.models.attention import KeyValues, Window, as_rows, attend_densely
from langdims_jax.models.decoder.config import DecoderConfig
from langdims_jax.models.layers import (
    Linear,
    Norm,
    Rotation,
    parameter,
    project,
    rotate,
    rotation,
    soft_cap,
)
from langdims_jax.models.sites import Hidden, Site, Tap, Units

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
Attend = Callable[[Float[Array, "tokens heads head_dim"], KeyValues], Units]
"""Lets queries attend to their sequences so far, given their own tokens' keys and values."""


class Reach(NamedTuple):
    """What differs between layers in how far they look. It is data, so they share a program."""

    rotation: Rotation
    window: Window


def rotations(config: DecoderConfig, positions: Int[Array, " tokens"]) -> list[Rotation]:
    ropes = filter(None, (config.rope, config.window_rope))
    return [rotation(positions, rope, config.head_dim) for rope in ropes]


def reach_of(config: DecoderConfig, layer: int | Array, angles: list[Rotation]) -> Reach:
    if config.windowed is None:
        return Reach(angles[0], config.window)
    is_windowed = jnp.asarray(config.windowed)[layer - 1]
    chosen = jax.tree.map(
        lambda far, near: jnp.where(is_windowed, near, far), angles[0], angles[-1]
    )
    return Reach(chosen, jnp.where(is_windowed, config.window or config.context, config.context))


def _norm(name: str, config: DecoderConfig, size: int | None = None) -> Norm:
    offset = float(config.gemma_block)
    return Norm(name, size or config.width, config.norm_eps, config.centred_norm, offset=offset)


class Attention(nnx.Module):
    def __init__(self, name: str, config: DecoderConfig, shards: int) -> None:
        self.config, self.repeats = config, config.stored_heads(shards) // config.kv_heads
        inner, kv = config.heads * config.head_dim, config.kv_heads * config.head_dim
        qkv = {f"{name}.q_proj": inner, f"{name}.k_proj": kv, f"{name}.v_proj": kv}
        self.qkv = Linear(qkv, config.width, bias=config.qkv_bias, sharded_axis=0, shards=shards)
        self.out = Linear(
            {f"{name}.o_proj": config.width}, inner, bias=config.out_bias, sharded_axis=1
        )
        if config.qk_norm:
            self.query_norm = _norm(f"{name}.q_norm", config, config.head_dim)
            self.key_norm = _norm(f"{name}.k_norm", config, config.head_dim)

    def __call__(self, x: Hidden, attend: Attend, angles: Rotation, tap: Tap) -> Hidden:
        config = self.config
        projected = map(tap, (Site.QUERY, Site.KEY, Site.VALUE), self.qkv(x), strict=True)
        queries, keys, values = (y.reshape(len(x), -1, config.head_dim) for y in projected)
        if config.qk_norm:
            queries, keys = self.query_norm(queries), self.key_norm(keys)
        queries, keys = (rotate(y, angles, config.interleaved_rope) for y in (queries, keys))
        new = KeyValues(*(jnp.repeat(y, self.repeats, axis=1) for y in (keys, values)))
        return tap(Site.ATTENTION_OUT, self.out(attend(queries * config.query_scale, new))[0])


class GatedMlp(nnx.Module):
    def __init__(self, name: str, config: DecoderConfig, shards: int) -> None:
        width, units, bias = config.width, config.mlp_width, config.mlp_bias
        self.activation = jax.nn.gelu if config.gemma_block else jax.nn.silu
        gate_up = {f"{name}.gate_proj": units, f"{name}.up_proj": units}
        self.gate_up = Linear(gate_up, width, bias=bias, sharded_axis=0, shards=shards)
        self.down = Linear({f"{name}.down_proj": width}, units, bias=bias, sharded_axis=1)

    def __call__(self, x: Hidden, tap: Tap) -> Hidden:
        gate, up = map(tap, (Site.GATE, Site.UP), self.gate_up(x), strict=True)
        return tap(Site.DOWN, self.down(tap(Site.ACTIVATION, self.activation(gate)) * up)[0])


class Block(nnx.Module):
    def __init__(self, name: str, config: DecoderConfig, shards: int) -> None:
        self.attention_norm = _norm(f"{name}.input_layernorm", config)
        self.attention = Attention(f"{name}.self_attn", config, shards)
        between = _norm(f"{name}.post_attention_layernorm", config)
        if config.gemma_block:
            self.mlp_norm: Norm | None = _norm(f"{name}.pre_feedforward_layernorm", config)
        else:
            self.mlp_norm = None if config.parallel_block else between
        after = _norm(f"{name}.post_feedforward_layernorm", config)
        self.attention_out_norm = between if config.gemma_block else None
        self.mlp_out_norm = after if config.gemma_block else None
        self.mlp = GatedMlp(f"{name}.mlp", config, shards)

    def __call__(self, hidden: Hidden, attend: Attend, angles: Rotation, tap: Tap) -> Hidden:
        normed = self.attention_norm(hidden)
        attended = self.attention(normed, attend, angles, tap)
        hidden += self.attention_out_norm(attended) if self.attention_out_norm else attended
        if self.mlp_norm is not None:
            hidden = tap(Site.PRE_MLP, hidden)
            normed = self.mlp_norm(hidden)
        mixed = self.mlp(normed, tap)
        hidden += self.mlp_out_norm(mixed) if self.mlp_out_norm else mixed
        return tap(Site.RESIDUAL, hidden)

    def without_cache(
        self,
        layer: int | Int[Array, ""],
        hidden: Hidden,
        positions: Int[Any, "rows length"],
        visible: Bool[Any, "rows length length"],
        tap: Tap = lambda site, x: x,
    ) -> Hidden:
        """With dense causal attention, through which gradients flow."""
        config, dtype = self.attention.config, self.attention.out.weight.dtype
        angles, window = reach_of(config, layer, rotations(config, jnp.ravel(positions)))
        back = positions[:, :, None] - positions[:, None]
        visible = visible & (back >= 0) & (True if window is None else back < window)
        scale, cap = config.head_dim**-0.5, config.attention_cap

        def in_rows(x: Array) -> Float[Array, "rows length heads head_dim"]:
            repeated = jnp.repeat(x, config.heads // x.shape[1], axis=1)
            return repeated.reshape(*positions.shape, config.heads, -1)

        def attend(queries: Array, new: KeyValues) -> Units:
            seen = KeyValues(*(in_rows(x).astype(dtype) for x in new))
            return attend_densely(in_rows(queries), seen, visible, dtype, scale, cap=cap)

        return self(hidden, attend, angles, tap)


class DecoderEnds(nnx.Module):
    """Both ends of the decoder: tokens to states, and states to logits."""

    def __init__(self, config: DecoderConfig, has_head: bool, shards: int) -> None:
        self.config = config
        # Split by vocabulary, each device keeps its own logits. An odd one is split by width.
        shape, axis = (config.vocab_size, config.width), int(config.vocab_size % shards > 0)
        self.embedding = parameter({EMBEDDING: shape}, axis)
        self.head = parameter({HEAD: shape}, axis) if has_head else None
        self.norm = _norm("model.norm", config)

    def embed(self, tokens: Int[Array, " tokens"]) -> Hidden:
        scale = math.sqrt(self.config.width) if self.config.gemma_block else 1.0
        return self.embedding[...][tokens].astype(jnp.float32) * scale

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
            [Block(f"model.layers.{index}", config, shards) for index in range(config.layers)]
        )

    def __call__(
        self, tokens: Int[ArrayLike, "*batch length"], mask: ArrayLike | None = None
    ) -> Float[Array, "*batch length vocab"]:
        """The logits after each token. `mask` is false for padding, on either side."""
        rows, positions, owners = as_rows(tokens, mask)
        hidden, visible = self.ends.embed(rows.ravel()), owners[:, :, None] == owners[:, None]
        for layer, block in enumerate(self.blocks, 1):
            hidden = block.without_cache(layer, hidden, positions, visible)
        return self.ends.logits(hidden).reshape(*np.shape(tokens), -1)
