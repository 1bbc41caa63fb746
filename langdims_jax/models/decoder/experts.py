"""A mixture of experts. Each device holds whole experts, and serves the tokens sent to them."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int

from langdims_jax.hardware.devices import MODEL_AXIS
from langdims_jax.models.decoder.config import DecoderConfig
from langdims_jax.models.layers import parameter, precision_for, project, unit_rms
from langdims_jax.models.sites import Hidden

# Rows of the left operand meet the expert that their group names, on its last axis.
_BY_EXPERT = jax.lax.RaggedDotDimensionNumbers((((1,), (2,)), ((), ())), [0], [0])


class Experts(nnx.Module):
    def __init__(self, name: str, config: DecoderConfig, shards: int) -> None:
        assert config.routing
        self.config, self.shards = config, shards
        count, units, width = config.routing.experts, config.routing.width, config.width
        self.gate_up = parameter({f"{name}.experts.gate_up_proj": (count, 2 * units, width)}, 0)
        self.down = parameter({f"{name}.experts.down_proj": (count, width, units)}, 0)
        router = "router.proj" if config.gemma_block else "gate"
        self.router = parameter({f"{name}.{router}.weight": (count, width)})
        if config.gemma_block:
            self.input_scale = parameter({f"{name}.router.scale": (width,)})
            self.expert_scale = parameter({f"{name}.router.per_expert_scale": (count,)})

    def __call__(self, x: Hidden, routed_by: Hidden, activation: Callable) -> Hidden:
        mix = functools.partial(_mix, activation, self.shards)
        if self.shards > 1:
            whole, split = PartitionSpec(), PartitionSpec(MODEL_AXIS)
            mix = jax.shard_map(
                mix,
                mesh=jax.typeof(self.down[...]).sharding.mesh,
                in_specs=(whole, whole, whole, split, split),
                out_specs=whole,
                check_vma=False,
            )
        return mix(x, *self._route(routed_by), self.gate_up[...], self.down[...])

    def _route(
        self, x: Hidden
    ) -> tuple[Float[Array, "tokens chosen"], Int[Array, "tokens chosen"]]:
        config = self.config
        assert config.routing
        if config.gemma_block:
            x = unit_rms(x, config.norm_eps) * self.input_scale[...] * config.width**-0.5
        chances = jax.nn.softmax(project(x, self.router[...]))
        shares, chosen = jax.lax.top_k(chances, config.routing.chosen)
        if config.routing.normalised:
            shares /= shares.sum(-1, keepdims=True)
        return shares * self.expert_scale[...][chosen] if config.gemma_block else shares, chosen


def _mix(
    activation: Callable,
    shards: int,
    x: Hidden,
    shares: Float[Array, "tokens chosen"],
    chosen: Int[Array, "tokens chosen"],
    gate_up: Float[Array, "experts 2*units width"],
    down: Float[Array, "experts width units"],
) -> Hidden:
    """Tokens are sorted by expert. Those for another device's come last, and belong to no group."""
    count = len(down)
    own = chosen.ravel() - (count * jax.lax.axis_index(MODEL_AXIS) if shards > 1 else 0)
    own = jnp.where((own >= 0) & (own < count), own, count)
    order, sizes = jnp.argsort(own), (own == jnp.arange(count)[:, None]).sum(1)

    def through(rows: Array, weights: Array) -> Array:
        precision, rows = precision_for(weights), rows.astype(weights.dtype)
        found = jax.lax.ragged_dot_general(rows, weights, sizes, _BY_EXPERT, precision, jnp.float32)
        return jnp.where(own[order, None] < count, found, 0)

    gate, up = jnp.split(through(x[order // chosen.shape[1]], gate_up), 2, axis=-1)
    mixed = through(activation(gate) * up, down)[jnp.argsort(order)].reshape(*chosen.shape, -1)
    total = (mixed * shares[..., None]).sum(1)
    return jax.lax.psum(total, MODEL_AXIS) if shards > 1 else total
