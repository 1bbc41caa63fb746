"""Layers that models share. Activations are float32; only matrix products use the weights' type."""

import itertools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from langdims_jax.models.loading.weights import Weight


def parameter(shapes: Mapping[str, tuple[int, ...]], sharded_axis: int | None = None) -> nnx.Param:
    return nnx.Param(Weight(shapes, sharded_axis))


def precision_for(weights: Array) -> jax.lax.Precision | None:
    """Accelerators round float32 operands unless told not to."""
    return jax.lax.Precision.HIGHEST if weights.dtype == jnp.float32 else None


def contract(equation: str, left: Array, right: Array) -> Array:
    """An einsum in the type of `right`, accumulated in float32."""
    left, precision = left.astype(right.dtype), precision_for(right)
    return jnp.einsum(
        equation, left, right, precision=precision, preferred_element_type=jnp.float32
    )


def project(
    x: Float[Array, "tokens inputs"], weight: Float[Array, "outputs inputs"]
) -> Float[Array, "tokens outputs"]:
    """x @ weight.T, accumulated in float32."""
    if jax.default_backend() == "cpu" and weight.dtype == jnp.float32 and len(x) <= 128:
        # XLA repacks the right operand on every call, so the weights go on the left: up to twice
        # as fast below 64 tokens. The barriers keep the compiler from swapping them back.
        barrier = jax.lax.optimization_barrier
        return barrier(weight @ barrier(x.T)).T
    return _product(x, weight)


@jax.custom_vjp
def _product(x: Array, weight: Array) -> Array:
    return contract("ti,oi->to", x, weight)


def _product_backward(saved: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
    """Left to itself, JAX would make float32 products of a bfloat16 layer's gradients."""
    x, weight = saved
    by_weight = contract("to,ti->oi", gradient, x.astype(weight.dtype))
    return contract("to,oi->ti", gradient, weight).astype(x.dtype), by_weight.astype(weight.dtype)


_product.defvjp(lambda x, weight: (_product(x, weight), (x, weight)), _product_backward)


class Dropout:
    """Each call draws a new mask. Without a key it changes nothing."""

    def __init__(self, rate: float, key: Array | None) -> None:
        self.rate, self._key, self._calls = rate, key if rate else None, itertools.count()

    @property
    def is_active(self) -> bool:
        return self._key is not None

    def keys(self, count: int) -> Array | None:
        return None if self._key is None else jax.random.split(self._next(self._key), count)

    def __call__(self, x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        if self._key is None:
            return x
        # Random numbers are dear on a CPU, so each one serves two elements.
        bits = jax.random.bits(self._next(self._key), (-(-x.size // 2),), jnp.uint32)
        draws = jnp.concatenate([bits >> 16, bits & 0xFFFF])[: x.size].reshape(x.shape)
        return jnp.where(draws >= round(self.rate * 65536), x / (1 - self.rate), 0)

    def _next(self, key: Array) -> Array:
        return jax.random.fold_in(key, next(self._calls))


class Linear(nnx.Module):
    """One or more of a checkpoint's linear layers with the same input, as a single product."""

    def __init__(
        self,
        outputs: Mapping[str, int],
        inputs: int,
        *,
        bias: bool,
        sharded_axis: int,
        shards: int = 1,
    ) -> None:
        self.shards = shards
        self.bounds = tuple(itertools.accumulate(size // shards for size in outputs.values()))[:-1]
        self.weight = parameter(
            {f"{name}.weight": (size, inputs) for name, size in outputs.items()}, sharded_axis
        )
        biases = {f"{name}.bias": (size,) for name, size in outputs.items()}
        self.bias = parameter(biases, None if sharded_axis else 0) if bias else None

    def __call__(self, x: Float[Array, "tokens inputs"]) -> list[Float[Array, "tokens _outputs"]]:
        y = project(x, self.weight[...])
        if self.bias is not None:
            y += self.bias[...]
        parts = jnp.split(y.reshape(len(x), self.shards, -1), self.bounds, axis=-1)
        return [part.reshape(len(x), -1) for part in parts]


class Norm(nnx.Module):
    """RMSNorm, or with `centred` a LayerNorm. Gemma stores its scales less an `offset` of 1."""

    def __init__(
        self,
        name: str,
        size: int,
        eps: float,
        centred: bool = False,
        bias: bool = False,
        offset: float = 0.0,
    ) -> None:
        self.eps, self.centred, self.offset = eps, centred, offset
        self.scale = parameter({f"{name}.weight": (size,)})
        self.bias = parameter({f"{name}.bias": (size,)}) if bias else None

    def __call__(self, x: Float[Array, "... size"]) -> Float[Array, "... size"]:
        if self.centred:
            x -= x.mean(-1, keepdims=True)
        scale = self.scale[...].astype(jnp.float32) + self.offset
        x = unit_rms(x, self.eps) * scale
        return x if self.bias is None else x + self.bias[...]


def unit_rms(x: Float[Array, "... size"], eps: float) -> Float[Array, "... size"]:
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + eps)


def soft_cap(x: Float[Array, "*shape"], cap: float | None) -> Float[Array, "*shape"]:
    return cap * jnp.tanh(x / cap) if cap else x
