"""One decoder for Llama, Mistral, Qwen and Cohere. Layers name their tensors in the checkpoint."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from langdims_jax.models.attention import KeyValues, Layout, attend
from langdims_jax.models.config import DecoderConfig
from langdims_jax.models.layers import Linear, Norm, Rotation, parameter, project, rotate
from langdims_jax.models.sites import Hidden, Site, Tap

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"


def _norm(name: str, config: DecoderConfig) -> Norm:
    return Norm(name, config.width, config.norm_eps, config.centred_norm)


class Attention(nnx.Module):
    def __init__(self, name: str, config: DecoderConfig, shards: int) -> None:
        self.config = config
        inner, kv = config.heads * config.head_dim, config.kv_heads * config.head_dim
        qkv = {f"{name}.q_proj": inner, f"{name}.k_proj": kv, f"{name}.v_proj": kv}
        self.qkv = Linear(qkv, config.width, bias=config.qkv_bias, sharded_axis=0, shards=shards)
        self.out = Linear(
            {f"{name}.o_proj": config.width}, inner, bias=config.out_bias, sharded_axis=1
        )
        if config.qk_norm:
            self.query_norm = Norm(f"{name}.q_norm", config.head_dim, config.norm_eps)
            self.key_norm = Norm(f"{name}.k_norm", config.head_dim, config.norm_eps)

    def __call__(
        self, x: Hidden, pool: KeyValues, layout: Layout, rotation: Rotation, tap: Tap
    ) -> tuple[Hidden, KeyValues]:
        config = self.config
        projected = map(tap, (Site.QUERY, Site.KEY, Site.VALUE), self.qkv(x))
        queries, keys, values = (y.reshape(len(x), -1, config.head_dim) for y in projected)
        if config.qk_norm:
            queries, keys = self.query_norm(queries), self.key_norm(keys)
        queries, keys = (rotate(y, rotation, config.interleaved_rope) for y in (queries, keys))
        attended, pool = attend(queries, KeyValues(keys, values), pool, layout, config.window)
        return tap(Site.ATTENTION_OUT, self.out(attended)[0]), pool


class GatedMlp(nnx.Module):
    def __init__(self, name: str, config: DecoderConfig, shards: int) -> None:
        width, units, bias = config.width, config.mlp_width, config.mlp_bias
        gate_up = {f"{name}.gate_proj": units, f"{name}.up_proj": units}
        self.gate_up = Linear(gate_up, width, bias=bias, sharded_axis=0, shards=shards)
        self.down = Linear({f"{name}.down_proj": width}, units, bias=bias, sharded_axis=1)

    def __call__(self, x: Hidden, tap: Tap) -> Hidden:
        gate, up = map(tap, (Site.GATE, Site.UP), self.gate_up(x))
        return tap(Site.DOWN, self.down(tap(Site.ACTIVATION, jax.nn.silu(gate)) * up)[0])


class Block(nnx.Module):
    def __init__(self, name: str, config: DecoderConfig, shards: int) -> None:
        self.attention_norm = _norm(f"{name}.input_layernorm", config)
        self.attention = Attention(f"{name}.self_attn", config, shards)
        self.mlp_norm = (
            None if config.parallel_block else _norm(f"{name}.post_attention_layernorm", config)
        )
        self.mlp = GatedMlp(f"{name}.mlp", config, shards)

    def __call__(
        self, hidden: Hidden, pool: KeyValues, layout: Layout, rotation: Rotation, tap: Tap
    ) -> tuple[Hidden, KeyValues]:
        normed = self.attention_norm(hidden)
        attended, pool = self.attention(normed, pool, layout, rotation, tap)
        hidden += attended
        if self.mlp_norm is not None:
            hidden = tap(Site.PRE_MLP, hidden)
            normed = self.mlp_norm(hidden)
        return tap(Site.RESIDUAL, hidden + self.mlp(normed, tap)), pool


class Vocabulary(nnx.Module):
    """Both ends of the decoder: tokens to states, and states to logits."""

    def __init__(self, config: DecoderConfig, has_head: bool) -> None:
        self.config = config
        shape = (config.vocab_size, config.width)
        self.embedding = parameter({EMBEDDING: shape}, sharded_axis=1)
        self.head = parameter({HEAD: shape}, sharded_axis=1) if has_head else None
        self.norm = _norm("model.norm", config)

    def embed(self, tokens: Int[Array, " tokens"]) -> Hidden:
        table = self.embedding[...]
        return table[tokens].astype(jnp.float32)

    def logits(self, hidden: Hidden) -> Float[Array, "tokens vocab"]:
        head = self.embedding if self.head is None else self.head
        return project(self.norm(hidden), head[...]) * self.config.logit_scale


class Decoder(nnx.Module):
    """The runtime calls the parts in turn, so that one compiled block serves every layer."""

    def __init__(self, config: DecoderConfig, has_head: bool, shards: int = 1) -> None:
        self.config = config
        self.vocabulary = Vocabulary(config, has_head)
        self.blocks = nnx.List(
            [Block(f"model.layers.{index}", config, shards) for index in range(config.layers)]
        )
