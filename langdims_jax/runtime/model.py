"""A checkpoint, its tokenizer and its weights on a mesh."""

import abc
import functools
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp

from langdims_jax.errors import InputError
from langdims_jax.models.checkpoint import Checkpoint
from langdims_jax.models.config import DecoderConfig, parse_config
from langdims_jax.models.decoder import HEAD, Decoder
from langdims_jax.models.encoder_config import EncoderConfig
from langdims_jax.models.t5_config import T5Config
from langdims_jax.models.tokenizer import Tokenizer
from langdims_jax.models.weights import count_parameters, fill
from langdims_jax.runtime import devices as hardware
from langdims_jax.runtime.programs import Programs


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
        devices: int = 1,
    ) -> None:
        self.checkpoint = Checkpoint(name, revision)
        blueprint, split_sizes = self._configure(self.checkpoint.read_json("config.json"))
        self.mesh = hardware.make_mesh(devices)
        self.everywhere = hardware.replicated(self.mesh)
        if math.gcd(*split_sizes.values()) % devices:
            sizes = ", ".join(f"{size} {name}" for name, size in split_sizes.items())
            raise InputError(f"{devices} devices do not divide this model's {sizes}.")
        self.parameters = count_parameters(blueprint)
        self.dtype: jnp.dtype = hardware.choose_dtype(dtype, self.parameters)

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


class LanguageModel(Model):
    """A decoder."""

    config: DecoderConfig

    def _configure(self, raw: Mapping[str, Any]) -> tuple[object, Mapping[str, int]]:
        self.config = config = parse_config(raw)
        self.longest_input = config.context - 1  # with room for an output token
        self.tokenizer = Tokenizer(self.checkpoint.folder)
        sizes = {
            "key-value heads": config.kv_heads,
            "dimensions": config.width,
            "MLP units": config.mlp_width,
        }
        return Decoder(config, has_head=not config.tied_embeddings), sizes

    @functools.cached_property
    def decoder(self) -> Decoder:
        self._require_room()
        tensors = self.checkpoint.tensors
        has_head = HEAD in tensors.shapes or not self.config.tied_embeddings
        return fill(Decoder(self.config, has_head, self.mesh.size), tensors, self.dtype, self.mesh)

    @functools.cached_property
    def programs(self) -> Programs:
        hardware.enable_compilation_cache()
        return Programs(self.decoder, self.mesh, self.dtype)

    def encode(
        self, texts: Sequence[str], chat: bool = False, places: Sequence[str] | None = None
    ) -> list[list[int]]:
        """Tokenises, and refuses what the model cannot read. `places` label the texts."""
        encoded = self.tokenizer.encode(texts, chat)
        for index, (text, tokens) in enumerate(zip(texts, encoded, strict=True)):
            place = places[index] if places else f"Prompt {index + 1}"
            self.require_readable(tokens, f"{place}: the text {text[:30]!r}")
        return encoded

    def tokens_of(self, text: str, lang: str | None) -> Sequence[int]:
        return self.tokenizer.encode([text])[0]


def load_model(
    name: str | os.PathLike[str],
    *,
    dtype: str | None = None,
    revision: str | None = None,
    devices: int = 1,
) -> LanguageModel:
    """Loads a decoder by Hub id or from a folder.

    Args:
        name: a Hub id, or a folder with config.json, weights and a tokenizer.
        dtype: "float32" or "bfloat16". The default suits the device.
        revision: a branch, tag or commit on the Hub.
        devices: how many devices each layer is split over.
    """
    model = LanguageModel(name, dtype, revision, devices)
    _ = model.programs
    return model
