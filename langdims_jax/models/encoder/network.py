"""One encoder for BERT, XLM-R and M2M100 / NLLB, over sentences that are packed into rows."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int
from numpy.typing import ArrayLike

from langdims_jax.models.attention import KeyValues, as_rows, attend_densely
from langdims_jax.models.encoder.config import EncoderConfig
from langdims_jax.models.layers import Linear, Norm, parameter
from langdims_jax.models.sites import Hidden

# The library's exact GELU goes through erfc, which takes longer.
_ACTIVATIONS = {
    "gelu": lambda x: x / 2 * (1 + jax.lax.erf(x * 0.5**0.5)),
    "gelu_new": jax.nn.gelu,
    "relu": jax.nn.relu,
}


def _norm(name: str, config: EncoderConfig) -> Norm:
    return Norm(name, config.width, config.norm_eps, centred=True, bias=True)


class EncoderBlock(nnx.Module):
    def __init__(self, index: int, config: EncoderConfig, shards: int) -> None:
        self.config, names = config, config.names
        name, width, units = f"{names.block}.{index}", config.width, config.mlp_width
        qkv = {f"{name}.{part}": width for part in names.qkv}
        self.qkv = Linear(qkv, width, bias=True, sharded_axis=0, shards=shards)
        self.out = Linear({f"{name}.{names.out}": width}, width, bias=True, sharded_axis=1)
        self.up = Linear({f"{name}.{names.up}": units}, width, bias=True, sharded_axis=0)
        self.down = Linear({f"{name}.{names.down}": width}, units, bias=True, sharded_axis=1)
        self.attention_norm = _norm(f"{name}.{names.attention_norm}", config)
        self.mlp_norm = _norm(f"{name}.{names.mlp_norm}", config)

    def __call__(self, hidden: Hidden, sentences: Int[Array, "rows length"]) -> Hidden:
        if self.config.translates:
            hidden += self._attend(self.attention_norm(hidden), sentences)
            return hidden + self._mlp(self.mlp_norm(hidden))
        hidden = self.attention_norm(hidden + self._attend(hidden, sentences))
        return self.mlp_norm(hidden + self._mlp(hidden))

    def _attend(self, x: Hidden, sentences: Int[Array, "rows length"]) -> Hidden:
        dtype, shape = self.qkv.weight.dtype, (*sentences.shape, self.config.heads, -1)
        queries, keys, values = (y.reshape(shape).astype(dtype) for y in self.qkv(x))
        visible, scale = sentences[:, :, None] == sentences[:, None], queries.shape[-1] ** -0.5
        return self.out(attend_densely(queries, KeyValues(keys, values), visible, dtype, scale))[0]

    def _mlp(self, x: Hidden) -> Hidden:
        return self.down(_ACTIVATIONS[self.config.activation](self.up(x)[0]))[0]


class Embeddings(nnx.Module):
    def __init__(self, config: EncoderConfig) -> None:
        def table(name: str, rows: int) -> nnx.Param:
            return parameter({f"embeddings.{name}_embeddings.weight": (rows, config.width)})

        self.config = config
        self.words = table("word", config.vocab_size)
        if not config.translates:
            self.positions = table("position", config.first_position + config.context)
            self.types = table("token_type", config.token_types)
            self.norm = _norm("embeddings.LayerNorm", config)

    def __call__(self, tokens: Int[Array, " tokens"], positions: Int[Array, " tokens"]) -> Hidden:
        config = self.config
        hidden = self.words[...][tokens].astype(jnp.float32) * config.embedding_scale
        positions += config.first_position
        if config.translates:
            return hidden + _sinusoids(positions, config.width)
        return self.norm(hidden + self.types[...][0] + self.positions[...][positions])


def _sinusoids(positions: Int[Array, " tokens"], width: int) -> Float[Array, "tokens width"]:
    angles = positions[:, None] * np.geomspace(1, 1e-4, width // 2, dtype=np.float32)
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)


class Encoder(nnx.Module):
    """The runtime calls the parts in turn, so that one compiled block serves every layer."""

    def __init__(self, config: EncoderConfig, shards: int = 1) -> None:
        self.embeddings = Embeddings(config)
        self.blocks = nnx.List([EncoderBlock(n, config, shards) for n in range(config.layers)])
        self.norm = _norm("encoder.layer_norm", config) if config.translates else None

    def __call__(
        self, tokens: Int[ArrayLike, "*batch length"], mask: ArrayLike | None = None
    ) -> Float[Array, "*batch length width"]:
        """The last states, after any final norm. `mask` is false for padding."""
        rows, positions, owners = as_rows(tokens, mask)
        hidden = self.embeddings(rows.ravel(), positions.ravel())
        for block in self.blocks:
            hidden = block(hidden, owners)
        return (self.norm(hidden) if self.norm else hidden).reshape(*np.shape(tokens), -1)
