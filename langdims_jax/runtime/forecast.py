"""What a job would take of each device's memory, from the model's config alone."""

from typing import NamedTuple

import jax

from langdims_jax.hardware import devices as hardware
from langdims_jax.hardware.mesh_shape import MeshShape, training_shape
from langdims_jax.hardware.step_sizes import step_sizes_for
from langdims_jax.models.decoder.config import DecoderConfig
from langdims_jax.models.t5.config import T5Config
from langdims_jax.runtime.model import Model
from langdims_jax.runtime.paged_attention.kernels import cached_heads
from langdims_jax.runtime.states.embedding import BATCH

PROMPT_TOKENS = 64  # a sentence in a template


class Forecast(NamedTuple):
    mesh: MeshShape
    batch_size: int  # for each copy of the model; in training, over all devices
    unit: str
    parts: dict[str, int]  # bytes on each device


class Machine(NamedTuple):
    devices: int
    device_bytes: int
    backend: str

    @classmethod
    def here(cls) -> Machine:
        return cls(jax.device_count(), hardware.device_bytes(), jax.default_backend())


def of_decoding(
    model: Model, mesh: MeshShape | int | None, machine: Machine, new_tokens: int, rows: int | None
) -> Forecast:
    config, shape = model.config, model.shape_for(mesh, machine.devices, machine.device_bytes)
    plan, weights = step_sizes_for(model.dtype, machine.backend), _weights(model, shape)
    if isinstance(config, DecoderConfig):
        keyed = map(config.of_block, range(config.layers - config.keyless_layers))
        units = sum(cached_heads(x, shape.model, machine.backend) * x.head_dim for x in keyed)
    else:
        assert isinstance(config, T5Config)
        units = config.decoder_layers * config.heads * config.head_dim
    row = 2 * units * model.dtype.itemsize // shape.model * (PROMPT_TOKENS + new_tokens)
    room = hardware.cache_share(machine.backend) * (machine.device_bytes - weights)
    rows = max(1, min(rows or plan.decode[-1], int(room // row)))
    working = 3 * 4 * rows * config.vocab_size + 2 * plan.gather_bytes // shape.model
    return Forecast(
        shape, rows, "rows", {"weights": weights, "cache": rows * row, "working": working}
    )


def of_embedding(model: Model, mesh: MeshShape | int | None, machine: Machine) -> Forecast:
    config, shape = model.config, model.shape_for(mesh, machine.devices, machine.device_bytes)
    plan = step_sizes_for(model.dtype, machine.backend)
    tokens = (plan.prefill if isinstance(config, DecoderConfig) else plan.encoder)[-1]
    states = 4 * (config.layers + 1) * config.width
    working = 2 * tokens * states + 3 * 4 * tokens * config.mlp_width // shape.model
    parts = {"weights": _weights(model, shape), "means": 4 * BATCH * states, "working": working}
    return Forecast(shape, tokens, "tokens", parts)


def of_training(
    model: Model,
    mesh: MeshShape | int | None,
    machine: Machine,
    batch_size: int,
    accumulate: int,
    max_length: int,
) -> Forecast:
    """With the whole vocabulary, and every pair at full length."""
    config, shape = model.config, training_shape(mesh, machine.devices)
    assert isinstance(config, T5Config)
    tokens = -(-batch_size // (shape.size * accumulate)) * max_length
    per_layer = 16 * config.width + 8 * config.mlp_width + 4 * config.heads * max_length
    per_token = 2 * config.vocab_size + (config.layers + config.decoder_layers) * per_layer
    parts = {
        "weights": 4 * model.parameters // shape.model,
        "moments": 8 * model.parameters // shape.model,
        "gradients": 4 * model.parameters,
        "working": 4 * tokens * per_token + model.dtype.itemsize * model.parameters,
    }
    return Forecast(shape, batch_size, "pairs", parts)


def _weights(model: Model, shape: MeshShape) -> int:
    return model.parameters * model.dtype.itemsize // shape.model
