"""A checkpoint, its tokenizer and its weights on a mesh."""

import abc
import copy
import functools
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding

from langdims_jax.data.conversations import AnyPrompt, last_message
from langdims_jax.errors import InputError
from langdims_jax.hardware import devices as hardware
from langdims_jax.hardware import hosts
from langdims_jax.hardware.compilation import enable_compilation_cache
from langdims_jax.hardware.mesh_shape import MeshShape, fitting_shape, parse_mesh
from langdims_jax.models.decoder.config import DecoderConfig
from langdims_jax.models.decoder.network import HEAD, Decoder
from langdims_jax.models.decoder.parsing import parse_config
from langdims_jax.models.decoder.tensor_names import decoder_tensors
from langdims_jax.models.encoder.config import EncoderConfig
from langdims_jax.models.loading.checkpoint import Checkpoint
from langdims_jax.models.loading.tokenizer import Tokenizer
from langdims_jax.models.loading.weights import count_parameters, fill
from langdims_jax.models.t5.config import T5Config
from langdims_jax.runtime.model_runner import ModelRunner
from langdims_jax.store.files import Fields
from langdims_jax.store.identity import Identity


class Model(abc.ABC):
    """What every kind of model shares. Weights are read on first use, so that bad input is
    refused before that wait."""

    config: DecoderConfig | EncoderConfig | T5Config
    longest_input: int

    def __init__(
        self,
        name: str | os.PathLike[str],
        dtype: str | None = None,
        revision: str | None = None,
        *,
        mesh: str | int | None = None,
    ) -> None:
        asked = parse_mesh(mesh)
        self.checkpoint = Checkpoint(name, revision)
        blueprint, self._split_sizes = self._configure(self.checkpoint.read_json("config.json"))
        self.parameters = count_parameters(blueprint)
        self.dtype: jnp.dtype = hardware.choose_dtype(dtype, self.parameters)
        memory = min(hosts.gather(hardware.device_bytes()))
        self.shape = self.shape_for(asked, jax.device_count(), memory)
        hosts.require_same("their models", lambda: [repr(self.config), self.dtype.name, self.shape])
        rows = hardware.make_mesh(self.shape).devices
        self.meshes = [Mesh(row[None], hardware.AXES) for row in rows]  # one for each copy
        self.mesh = next(mesh for mesh in self.meshes if mesh.local_devices)
        self._replicas: dict[int, Any] = {}

    @property
    def everywhere(self) -> NamedSharding:
        return hardware.replicated(self.mesh)

    def shape_for(self, asked: MeshShape | int | None, devices: int, memory: int) -> MeshShape:
        """The shape that was asked for, or the one that suits devices with this much memory."""
        common = math.gcd(*self._split_sizes.values()) or 1
        if not isinstance(asked, MeshShape):
            return fitting_shape(
                asked or devices,
                self.parameters * self.dtype.itemsize,
                memory,
                lambda split: common % split == 0 and hardware.lines_up_with_hosts(split),
            )
        if asked.model > 1 and not self._split_sizes:
            raise InputError(f"This model translates unsplit, so give --mesh={asked.size}x1.")
        if common % asked.model:
            sizes = ", ".join(f"{size} {name}" for name, size in self._split_sizes.items())
            raise InputError(
                f"{asked.model} devices do not divide this model's {sizes}. "
                f"The mesh's second number must divide {common}."
            )
        return asked

    def replica(self, number: int) -> Self:
        """The copy on one of `meshes`. Its weights are read when it is first used."""
        if self.meshes[number] is self.mesh:
            return self
        if number not in self._replicas:
            self._replicas[number] = other = copy.copy(self)
            other.mesh, other._replicas = self.meshes[number], {}
            for name, member in vars(type(self)).items():
                if isinstance(member, functools.cached_property):
                    vars(other).pop(name, None)
        return self._replicas[number]

    @abc.abstractmethod
    def _configure(self, raw: Mapping[str, Any]) -> tuple[object, Mapping[str, int]]:
        """Sets `config`. Returns the weights' blueprint, and the sizes that devices divide."""

    def _require_room(self) -> None:
        needed, free = self.parameters * self.dtype.itemsize, hardware.free_bytes(self.mesh)
        if needed > free:
            raise InputError(
                f"The weights take {needed / 1e9:.1f} GB in {self.dtype}, but {free / 1e9:.1f} GB "
                "are free. Use bfloat16, more devices or a smaller model."
            )

    def require_readable(self, tokens: Sequence[int], label: str) -> None:
        if not len(tokens):
            raise InputError(f"{label} is empty.")
        if len(tokens) > self.longest_input:
            raise InputError(
                f"{label} is too long: it has {len(tokens)} tokens, and the model's context "
                f"takes {self.longest_input}."
            )
        if min(tokens) < 0 or max(tokens) >= self.config.vocab_size:
            raise InputError(f"{label} has a token outside the model's vocabulary.")

    def describe(self) -> dict[str, str | None]:
        return {
            "name": self.checkpoint.name,
            "revision": self.checkpoint.revision,
            "fingerprint": self.checkpoint.fingerprint,
            "dtype": self.dtype.name,
        }

    def identify(
        self, settings: Fields, about: Fields | None = None, former: Fields | None = None
    ) -> Identity:
        """The identity of what this model makes under these settings."""
        return Identity(
            settings | {"model": self.checkpoint.fingerprint, "dtype": self.dtype.name},
            {"model": self.describe(), **(about or {})},
            {"model": self.checkpoint.former_fingerprint, **(former or {})},
        )


class LanguageModel(Model):
    """A decoder whose weights are read on first use. `decoder` is its Flax module."""

    config: DecoderConfig

    def _configure(self, raw: Mapping[str, Any]) -> tuple[object, Mapping[str, int]]:
        self.config = config = parse_config(raw)
        self.longest_input = config.context - 1  # with room for an output token
        self.tokenizer = Tokenizer(self.checkpoint, is_decoder=True)
        sizes = {
            "heads": config.heads,
            "key units": config.kv_heads * config.head_dim,
            "dimensions": config.width,
            "MLP units": config.mlp_width,
            **({"experts": config.routing.experts} if config.routing else {}),
        }
        return Decoder(config, has_head=not config.tied_embeddings), sizes

    @property
    def decoder(self) -> Decoder:
        return self.runner.decoder

    @functools.cached_property
    def runner(self) -> ModelRunner:
        self._require_room()
        enable_compilation_cache()
        tensors = decoder_tensors(self.checkpoint.tensors, self.config)
        where = self.dtype, self.mesh
        blueprint = Decoder(self.config, HEAD in tensors.shapes, self.mesh.size)
        outline = jax.tree.map(lambda weight: weight.abstract(*where), blueprint)
        return ModelRunner(outline, lambda: fill(blueprint, tensors, *where), self.mesh, self.dtype)

    def encode(
        self,
        texts: Sequence[AnyPrompt],
        chat: bool = False,
        places: Sequence[str] | None = None,
        think: bool = False,
    ) -> list[list[int]]:
        """Tokenises, and refuses what the model cannot read. `places` label the texts."""
        encoded = self.tokenizer.encode(texts, chat, think)
        for index, (text, tokens) in enumerate(zip(texts, encoded, strict=True)):
            place = places[index] if places else f"Prompt {index + 1}"
            self.require_readable(tokens, f"{place}: the text {last_message(text)[:30]!r}")
        return encoded

    def tokens_of(self, text: str, lang: str | None) -> Sequence[int]:
        return self.tokenizer.encode([text])[0]


def load_model(
    name: str | os.PathLike[str],
    *,
    dtype: str | None = None,
    revision: str | None = None,
    mesh: str | int | None = None,
) -> LanguageModel:
    """Loads a decoder by Hub id or from a folder.

    Args:
        name: a Hub id, or a folder with config.json, weights and a tokenizer.
        dtype: "float32" or "bfloat16". The default suits the device.
        revision: a branch, tag or commit on the Hub.
        mesh: "4x2" is four copies, each split over two devices, and "8" is eight devices. By
            default all devices are used, for as many copies as fit.
    """
    model = LanguageModel(name, dtype, revision, mesh=mesh)
    _ = model.decoder
    return model
