"""One block for every decoder family. Layers name their checkpoint tensors."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from langdims_jax.models.attention import KeyValues, attend_densely
from langdims_jax.models.decoder.config import DecoderConfig
from langdims_jax.models.decoder.experts import Experts
from langdims_jax.models.decoder.rotary import Rotation, rotate
from langdims_jax.models.layers import Linear, Norm, parameter, project, unit_rms
from langdims_jax.models.sites import Hidden, Site, Tap, Units

Attend = Callable[[Float[Array, "tokens heads head_dim"], KeyValues | None], Units]
"""Lets queries attend to their sequences so far, given their own tokens' keys and values, if the
layer has any."""
Lent = dict[bool, KeyValues]
"""For layers without keys, the latest ones of a layer with a window, and of one without."""


class TokenInputs(NamedTuple):
    """What blocks need to know of the tokens, beside their states."""

    rotations: list[Rotation]  # for layers without a window, and then any other for those with one
    query_factor: Float[Array, "tokens 1 1"] | None
    embedded: Float[Array, "tokens _layers layer_input_width"] | None

    def at(self, config: DecoderConfig, layer: int | Array) -> TokenInputs:
        """One layer's. Which layer it is can be data, so that blocks share a program."""
        fitting = [each for each in self.rotations if 2 * each[0].shape[-1] == config.head_dim]
        cos, sin = fitting[0]
        if config.windowed and fitting[1:]:
            is_windowed = jnp.asarray(config.windowed)[layer - 1]
            cos, sin = (
                jnp.where(is_windowed, near, far) for far, near in zip(*fitting, strict=True)
            )
        if config.rotated:
            is_rotated = jnp.asarray(config.rotated)[layer - 1]
            cos, sin = jnp.where(is_rotated, cos, 1), jnp.where(is_rotated, sin, 0)
        embedded = None if self.embedded is None else self.embedded[:, layer - 1, None]
        return TokenInputs([(cos, sin)], self.query_factor, embedded)


def norm_for(name: str, config: DecoderConfig, size: int | None = None) -> Norm:
    offset = float(config.offset_norm)
    return Norm(name, size or config.width, config.norm_eps, config.centred_norm, offset=offset)


def _activation(config: DecoderConfig) -> Callable[[Units], Units]:
    return jax.nn.gelu if config.gemma_block else jax.nn.silu


class Attention(nnx.Module):
    def __init__(self, name: str, config: DecoderConfig, shards: int) -> None:
        self.config, self.repeats = config, config.stored_heads(shards) // config.kv_heads
        inner, kv = config.heads * config.head_dim, config.kv_heads * config.head_dim
        own = "kv"[: 2 - config.values_are_keys] * config.has_keys
        qkv = {f"{name}.q_proj": inner, **{f"{name}.{letter}_proj": kv for letter in own}}
        self.qkv = Linear(qkv, config.width, bias=config.qkv_bias, sharded_axis=0, shards=shards)
        self.out = Linear(
            {f"{name}.o_proj": config.width}, inner, bias=config.out_bias, sharded_axis=1
        )
        if config.qk_norm:
            self.query_norm = norm_for(f"{name}.q_norm", config, config.head_dim)
        if config.qk_norm and config.has_keys:
            self.key_norm = norm_for(f"{name}.k_norm", config, config.head_dim)

    def __call__(self, x: Hidden, attend: Attend, inputs: TokenInputs, tap: Tap) -> Hidden:
        config, (angles,), (queries, *rest) = self.config, inputs.rotations, self.qkv(x)

        def by_head(site: Site, units: Units) -> Float[Array, "tokens heads head_dim"]:
            return tap(site, units).reshape(len(x), -1, config.head_dim)

        queries, new = by_head(Site.QUERY, queries), None
        queries = self.query_norm(queries) if config.qk_norm else queries
        queries = rotate(queries, angles, config.interleaved_rope) * config.query_scale
        if inputs.query_factor is not None:
            queries *= inputs.query_factor
        if rest:
            keys, values = by_head(Site.KEY, rest[0]), by_head(Site.VALUE, rest[-1])
            keys = self.key_norm(keys) if config.qk_norm else keys
            keys = rotate(keys, angles, config.interleaved_rope)
            values = unit_rms(values, config.norm_eps) if config.value_norm else values
            new = KeyValues(*(jnp.repeat(y, self.repeats, axis=1) for y in (keys, values)))
        return tap(Site.ATTENTION_OUT, self.out(attend(queries, new))[0])


class GatedMlp(nnx.Module):
    def __init__(self, name: str, config: DecoderConfig, shards: int) -> None:
        width, units, bias = config.width, config.mlp_width, config.mlp_bias
        self.activation = _activation(config)
        gate_up = {f"{name}.gate_proj": units, f"{name}.up_proj": units}
        self.gate_up = Linear(gate_up, width, bias=bias, sharded_axis=0, shards=shards)
        self.down = Linear({f"{name}.down_proj": width}, units, bias=bias, sharded_axis=1)

    def __call__(self, x: Hidden, tap: Tap) -> Hidden:
        gate, up = map(tap, (Site.GATE, Site.UP), self.gate_up(x), strict=True)
        return tap(Site.DOWN, self.down(tap(Site.ACTIVATION, self.activation(gate)) * up)[0])


class RoutedMlp(nnx.Module):
    def __init__(self, name: str, config: DecoderConfig, shards: int) -> None:
        self.activation, self.experts = _activation(config), Experts(f"{name}.mlp", config, shards)

    def __call__(self, x: Hidden, tap: Tap) -> Hidden:
        return tap(Site.DOWN, self.experts(x, x, self.activation))


class ExpertsBeside(nnx.Module):
    """Gemma 4 adds its experts' output to its MLP's, each under a norm."""

    def __init__(self, name: str, config: DecoderConfig, shards: int) -> None:
        self.activation, self.experts = _activation(config), Experts(name, config, shards)
        self.mlp_out_norm = norm_for(f"{name}.post_feedforward_layernorm_1", config)
        self.norm = norm_for(f"{name}.pre_feedforward_layernorm_2", config)
        self.out_norm = norm_for(f"{name}.post_feedforward_layernorm_2", config)

    def __call__(self, hidden: Hidden, mlp_output: Hidden) -> Hidden:
        routed = self.experts(self.norm(hidden), hidden, self.activation)
        return self.mlp_out_norm(mlp_output) + self.out_norm(routed)


class LayerInput(nnx.Module):
    """Lets the stream gate the embedding that a token has for this layer."""

    def __init__(self, name: str, config: DecoderConfig) -> None:
        size, width = config.layer_input_width, config.width
        self.activation = _activation(config)
        self.gate = parameter({f"{name}.per_layer_input_gate.weight": (size, width)})
        self.out = parameter({f"{name}.per_layer_projection.weight": (width, size)})
        self.norm = norm_for(f"{name}.post_per_layer_input_norm", config)

    def __call__(self, hidden: Hidden, embedded: Units) -> Hidden:
        gated = self.activation(project(hidden, self.gate[...])) * embedded
        return self.norm(project(gated, self.out[...]))


class Block(nnx.Module):
    def __init__(self, name: str, config: DecoderConfig, shards: int) -> None:
        self.attention_norm = norm_for(f"{name}.input_layernorm", config)
        self.attention = Attention(f"{name}.self_attn", config, shards)
        between = norm_for(f"{name}.post_attention_layernorm", config)
        if config.gemma_block:
            self.mlp_norm: Norm | None = norm_for(f"{name}.pre_feedforward_layernorm", config)
        else:
            self.mlp_norm = None if config.parallel_block else between
        after = norm_for(f"{name}.post_feedforward_layernorm", config)
        self.attention_out_norm = between if config.gemma_block else None
        self.mlp_out_norm = after if config.gemma_block else None
        is_beside = config.routing and config.gemma_block
        self.beside = ExpertsBeside(name, config, shards) if is_beside else None
        self.mlp = (
            RoutedMlp(name, config, shards)
            if config.routing and not is_beside
            else GatedMlp(f"{name}.mlp", config, shards)
        )
        self.layer_input = LayerInput(name, config) if config.layer_input_width else None
        self.scale = parameter({f"{name}.layer_scalar": (1,)}) if config.scaled_block else None

    def __call__(self, hidden: Hidden, attend: Attend, inputs: TokenInputs, tap: Tap) -> Hidden:
        """`inputs` are this layer's."""
        normed = self.attention_norm(hidden)
        attended = self.attention(normed, attend, inputs, tap)
        hidden += self.attention_out_norm(attended) if self.attention_out_norm else attended
        if self.mlp_norm is not None:
            hidden = tap(Site.PRE_MLP, hidden)
            normed = self.mlp_norm(hidden)
        mixed = self.mlp(normed, tap)
        mixed = self.beside(hidden, mixed) if self.beside else mixed
        hidden += self.mlp_out_norm(mixed) if self.mlp_out_norm else mixed
        if self.layer_input and inputs.embedded is not None:
            hidden += self.layer_input(hidden, inputs.embedded[:, 0])
        return tap(Site.RESIDUAL, hidden if self.scale is None else hidden * self.scale[...])

    def without_cache(
        self,
        layer: int | Int[Array, ""],
        state: DenseState,
        positions: Int[Any, "rows length"],
        visible: Bool[Any, "rows length length"],
        tap: Tap = lambda site, x: x,
    ) -> DenseState:
        """With dense causal attention, through which gradients flow."""
        config, dtype = self.attention.config, self.attention.out.weight.dtype
        back, lent = positions[:, :, None] - positions[:, None], dict(state.lent)
        has_window = jnp.asarray([*map(config.is_windowed, range(config.layers))])[layer - 1]
        visible = visible & (back >= 0) & ((back < (config.window or 0)) | ~has_window)
        scale, cap = config.head_dim**-0.5, config.attention_cap

        def in_rows(x: Array) -> Float[Array, "rows length heads head_dim"]:
            repeated = jnp.repeat(x, config.heads // x.shape[1], axis=1)
            return repeated.reshape(*positions.shape, config.heads, -1)

        def attend(queries: Array, new: KeyValues | None) -> Units:
            if config.keyless_layers:
                new = lent[config.near] = new or lent[config.near]
            seen = KeyValues(*(in_rows(x).astype(dtype) for x in new or ()))
            return attend_densely(in_rows(queries), seen, visible, dtype, scale, cap=cap)

        hidden = self(state.hidden, attend, state.inputs.at(config, layer), tap)
        return DenseState(hidden, state.inputs, lent)


class DenseState(NamedTuple):
    """What one block hands to the next when there is no cache."""

    hidden: Hidden
    inputs: TokenInputs
    lent: Lent
