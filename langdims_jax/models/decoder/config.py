"""One description that covers every decoder family."""

import dataclasses
import math
from typing import Any


@dataclasses.dataclass(frozen=True)
class Rope:
    """Rotary position settings, under the names that config.json gives them."""

    theta: float
    kind: str = "default"
    factor: float = 1.0
    original_max_position_embeddings: int = 8192
    low_freq_factor: float = 1.0  # this and the next belong to the `llama3` kind
    high_freq_factor: float = 4.0
    beta_fast: float = 32.0  # these four to `yarn`
    beta_slow: float = 1.0
    truncate: bool = True
    attention_factor: float = 1.0
    partial_rotary_factor: float = 1.0  # and this to `proportional`


@dataclasses.dataclass(frozen=True)
class Routing:
    """A mixture of experts."""

    experts: int
    chosen: int  # for each token
    width: int  # of an expert's MLP
    normalised: bool  # the chosen experts' weights sum to 1


@dataclasses.dataclass(frozen=True)
class DecoderConfig:
    family: str
    vocab_size: int
    width: int
    mlp_width: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    context: int
    norm_eps: float
    rope: Rope
    tied_embeddings: bool
    qkv_bias: bool
    out_bias: bool
    mlp_bias: bool
    window: int | None
    logit_scale: float
    qk_norm: bool = False
    centred_norm: bool = False  # LayerNorm without a bias, in place of RMSNorm
    parallel_block: bool = False  # attention and MLP read the same input
    interleaved_rope: bool = False
    # As Gemma has them: GELU, norms on each sublayer's output too, and scaled embeddings.
    gemma_block: bool = False
    offset_norm: bool = False  # a norm's scales are stored less 1
    value_norm: bool = False
    scaled_block: bool = False  # its output has a learnt factor
    query_scale: float = 1.0  # beside 1 / sqrt(head_dim)
    query_growth: float = 0.0  # with the logarithm of the position, in original contexts
    attention_cap: float | None = None
    logit_cap: float | None = None
    windowed: tuple[bool, ...] | None = None  # which layers have the window, if only some do
    window_rope: Rope | None = None  # theirs, if it differs
    rotated: tuple[bool, ...] | None = None  # which layers have a rope, if only some do
    routing: Routing | None = None  # in a Gemma block beside the MLP, and otherwise in its place
    layer_input_width: int = 0  # of the embedding that each layer has of its own
    keyless_layers: int = 0  # the last ones, which read the keys and values of earlier layers
    has_keys: bool = True
    near: bool = False  # among such layers, whether this block is of the kind with a window
    values_are_keys: bool = False
    variants: tuple[tuple[tuple[str, Any], ...], ...] = ()  # by layer, the fields that differ

    def of_block(self, index: int) -> DecoderConfig:
        """As one block sees it. Blocks count from 0."""
        return dataclasses.replace(self, **dict(self.variants[index])) if self.variants else self

    def is_windowed(self, index: int) -> bool:
        return bool(self.window) and (not self.windowed or self.windowed[index])

    def keys_block(self, index: int) -> int:
        """The block whose keys and values this one reads: the last of its kind that has some."""
        earlier = range(min(index + 1, self.layers - self.keyless_layers))
        return max(n for n in earlier if self.is_windowed(n) == self.is_windowed(index))

    def stored_heads(self, shards: int) -> int:
        """The cache repeats key-value heads until each device has whole ones."""
        return math.lcm(self.kv_heads, shards)
