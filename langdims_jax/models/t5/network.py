"""T5, mT5 and Flan-T5. Tokens lie in flat arrays, and are laid out in rows only for attention."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int
from numpy.typing import ArrayLike

from langdims_jax.models.attention import KeyValues, as_rows, attend_densely
from langdims_jax.models.layers import Dropout, Linear, Norm, parameter, project
from langdims_jax.models.sites import Hidden
from langdims_jax.models.t5.config import T5Config

EMBEDDING, HEAD = "shared.weight", "lm_head.weight"
Heads = Float[Array, "tokens heads head_dim"]
Attended = Float[Array, "tokens heads*head_dim"]
NO_DROPOUT = Dropout(0.0, None)


class TokenGrid(NamedTuple):
    """Flat tokens, and their places in rows. A cell sees the cells of its row with its owner."""

    tokens: Int[Any, " tokens"]
    places: Int[Any, " tokens"]  # index into the flattened `cells`
    cells: Int[Any, "rows length"]  # index into the tokens
    owners: Int[Any, "rows length"]

    @classmethod
    def of(cls, tokens: Int[Any, "rows length"], owners: Int[Any, "rows length"]) -> Self:
        places = jnp.arange(tokens.size)
        return cls(tokens.ravel(), places, places.reshape(tokens.shape), owners)


class T5Block(nnx.Module):
    def __init__(self, side: str, index: int, config: T5Config) -> None:
        self.config, width, inner = config, config.width, config.heads * config.head_dim
        is_decoder = side == "decoder"
        own, cross, mlp = (f"{side}.block.{index}.layer.{n}" for n in (0, 1, 1 + is_decoder))

        def linear(prefix: str, names: str, outputs: int, inputs: int) -> Linear:
            sizes = {f"{prefix}.{name}": outputs for name in names.split()}
            return Linear(sizes, inputs, bias=False, sharded_axis=0)

        self.own_norm = Norm(f"{own}.layer_norm", width, config.norm_eps)
        self.qkv = linear(f"{own}.SelfAttention", "q k v", inner, width)
        self.own_out = linear(f"{own}.SelfAttention", "o", width, inner)
        if is_decoder:
            self.cross_norm = Norm(f"{cross}.layer_norm", width, config.norm_eps)
            self.cross_query = linear(f"{cross}.EncDecAttention", "q", inner, width)
            self.cross_kv = linear(f"{cross}.EncDecAttention", "k v", inner, width)
            self.cross_out = linear(f"{cross}.EncDecAttention", "o", width, inner)
        self.mlp_norm = Norm(f"{mlp}.layer_norm", width, config.norm_eps)
        ups = "wi_0 wi_1" if config.gated else "wi"
        self.up = linear(f"{mlp}.DenseReluDense", ups, config.mlp_width, width)
        self.down = linear(f"{mlp}.DenseReluDense", "wo", width, config.mlp_width)

    def __call__(
        self,
        hidden: Hidden,
        attend_own: Callable[[Heads, KeyValues], Attended],
        attend_source: Callable[[Heads], Attended] | None,
        drop: Dropout = NO_DROPOUT,
    ) -> Hidden:
        queries, keys, values = self._heads(self.qkv(self.own_norm(hidden)))
        hidden += drop(self.own_out(attend_own(queries, KeyValues(keys, values)))[0])
        if attend_source:
            [queries] = self._heads(self.cross_query(self.cross_norm(hidden)))
            hidden += drop(self.cross_out(attend_source(queries))[0])
        units = self.up(self.mlp_norm(hidden))
        active = jax.nn.gelu(units[0]) * units[1] if self.config.gated else jax.nn.relu(units[0])
        return hidden + drop(self.down(drop(active))[0])

    def read_source(self, encoded: Hidden) -> KeyValues:
        return KeyValues(*self._heads(self.cross_kv(encoded)))

    def _heads(self, parts: list[Attended]) -> list[Heads]:
        return [part.reshape(len(part), self.config.heads, -1) for part in parts]


class T5Ends(nnx.Module):
    """All that is not a block: the vocabulary, the position biases and the final norms."""

    def __init__(self, config: T5Config, has_head: bool) -> None:
        self.config, table = config, (config.vocab_size, config.width)
        self.embedding = parameter({EMBEDDING: table})
        self.head = parameter({HEAD: table}) if has_head else None
        bias = "block.0.layer.0.SelfAttention.relative_attention_bias.weight"
        self.encoder_bias = parameter({f"encoder.{bias}": (config.buckets, config.heads)})
        self.decoder_bias = parameter({f"decoder.{bias}": (config.buckets, config.heads)})
        self.encoder_norm = Norm("encoder.final_layer_norm", config.width, config.norm_eps)
        self.decoder_norm = Norm("decoder.final_layer_norm", config.width, config.norm_eps)

    def embed(self, tokens: Int[Array, " tokens"]) -> Hidden:
        return self.embedding[...][tokens].astype(jnp.float32)

    def logits(self, normed: Hidden) -> Float[Array, "tokens vocab"]:
        head = self.embedding if self.head is None else self.head
        return project(normed * self.config.logit_scale, head[...])

    def bias(self, back: Int[np.ndarray, "*shape"], causal: bool) -> Float[Array, "*shape heads"]:
        """For keys that stand `back` positions before their query. Far ones share buckets."""
        buckets = self.config.buckets // (1 if causal else 2)
        distance, exact = np.maximum(back, 0) if causal else abs(back), buckets // 2
        # In float32, as T5 was trained: some distances lie exactly on a bucket's edge.
        growth = np.log(np.maximum(distance, 1).astype("f4") / np.float32(exact))
        growth /= np.float32(np.log(self.config.max_distance / exact))
        far = np.minimum(exact + (growth * np.float32(buckets - exact)).astype(int), buckets - 1)
        index = np.where(distance < exact, distance, far) + (0 if causal else buckets * (back < 0))
        return (self.decoder_bias if causal else self.encoder_bias)[...][index].astype(jnp.float32)


class T5(nnx.Module):
    """Each side is one block whose arrays have a leading axis of layers, and runs as a scan, so
    that the time to compile its gradient does not grow with depth."""

    def __init__(self, ends: T5Ends, encoder: T5Block, decoder: T5Block) -> None:
        self.ends, self.encoder, self.decoder = ends, encoder, decoder

    def __call__(
        self,
        source: Int[ArrayLike, "*batch source"],
        target: Int[ArrayLike, "*batch target"],
        mask: ArrayLike | None = None,
    ) -> Float[Array, "*batch target vocab"]:
        """The logits after each target token. `mask` is false for the source's padding."""
        grids = (TokenGrid.of(*as_rows(*each)[::2]) for each in ((source, mask), (target, None)))
        return self.packed(next(grids), next(grids)).reshape(*np.shape(target), -1)

    def encode(self, source: TokenGrid, drop: Dropout = NO_DROPOUT) -> Hidden:
        return drop(self.ends.encoder_norm(self._run(source, None, drop)))

    def packed(
        self, source: TokenGrid, target: TokenGrid, drop: Dropout = NO_DROPOUT
    ) -> Float[Array, "tokens vocab"]:
        """As a call, on flat tokens. A row holds one sentence, the same in both grids."""
        hidden = self._run(target, (source, self.encode(source, drop)), drop)
        return self.ends.logits(drop(self.ends.decoder_norm(hidden)))

    def _run(self, grid: TokenGrid, read: tuple[TokenGrid, Hidden] | None, drop: Dropout) -> Hidden:
        columns, config = np.arange(grid.cells.shape[1]), self.ends.config
        back = columns[:, None] - columns
        visible = (grid.owners[:, :, None] == grid.owners[:, None]) & (back >= 0 if read else True)
        bias = jnp.moveaxis(self.ends.bias(back, causal=bool(read)), -1, 0)
        dtype = self.decoder.qkv.weight.dtype

        def layer(hidden: Hidden, inputs: tuple[T5Block, Array | None]) -> tuple[Hidden, None]:
            block, inner = inputs[0], Dropout(drop.rate, inputs[1])
            attend_own = functools.partial(_attend, grid, grid, visible, dtype, bias, inner)
            if not read:
                return block(hidden, attend_own, None, inner), None
            source, encoded = read
            seen, is_real = block.read_source(encoded), source.owners[:, None] >= 0
            attend_source = functools.partial(
                _attend, grid, source, is_real, dtype, None, inner, seen=seen
            )
            return block(hidden, attend_own, attend_source, inner), None

        blocks, depth = (
            (self.decoder, config.decoder_layers) if read else (self.encoder, config.layers)
        )
        return jax.lax.scan(layer, drop(self.ends.embed(grid.tokens)), (blocks, drop.keys(depth)))[
            0
        ]


def _attend(
    asking: TokenGrid,
    asked: TokenGrid,
    visible: Array,
    dtype: jnp.dtype,
    bias: Array | None,
    drop: Dropout,
    queries: Heads,
    seen: KeyValues,
) -> Attended:
    in_rows = KeyValues(*(x[asked.cells] for x in seen))
    return attend_densely(queries[asking.cells], in_rows, visible, dtype, bias=bias, drop=drop)[
        asking.places
    ]
