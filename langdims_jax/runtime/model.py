"""A checkpoint, its tokenizer and its weights on a mesh."""

import functools
import math
import os
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from langdims_jax.errors import InputError
from langdims_jax.models.checkpoint import Checkpoint
from langdims_jax.models.config import parse_config
from langdims_jax.models.decoder import HEAD, Decoder
from langdims_jax.models.tokenizer import Tokenizer
from langdims_jax.models.weights import fill
from langdims_jax.runtime import devices as hardware
from langdims_jax.runtime.programs import Programs


class LanguageModel:
    """Reads the weights on first use, so that bad input is refused before that wait."""

    def __init__(
        self,
        name: str | os.PathLike[str],
        dtype: str | None = None,
        revision: str | None = None,
        devices: int = 1,
    ) -> None:
        self.checkpoint = Checkpoint(name, revision)
        self.config = config = parse_config(self.checkpoint.read_json("config.json"))
        self.mesh = hardware.make_mesh(devices)
        if math.gcd(config.kv_heads, config.width, config.mlp_width) % devices:
            raise InputError(
                f"{devices} devices do not divide this model's {config.kv_heads} key-value heads, "
                f"width {config.width} and MLP width {config.mlp_width}."
            )
        weights = jax.tree.leaves(Decoder(config, has_head=not config.tied_embeddings))
        self.parameters = sum(math.prod(shape) for w in weights for shape in w.shapes.values())
        self.dtype: jnp.dtype = hardware.choose_dtype(dtype, self.parameters)
        self.tokenizer = Tokenizer(self.checkpoint.folder)

    @functools.cached_property
    def decoder(self) -> Decoder:
        needed, free = self.parameters * self.dtype.itemsize, hardware.free_bytes(self.mesh)
        if needed > free:
            raise InputError(
                f"The weights take {needed / 1e9:.1f} GB in {self.dtype}, but {free / 1e9:.1f} GB "
                "are free. Use bfloat16, more devices or a smaller model."
            )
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

    def require_readable(self, tokens: Sequence[int], label: str) -> None:
        if not len(tokens):
            raise InputError(f"{label} is empty.")
        if len(tokens) >= self.config.context:
            raise InputError(
                f"{label} is too long: it has {len(tokens)} tokens, and the model's context "
                f"holds {self.config.context} with the output."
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


def load_model(
    name: str | os.PathLike[str],
    *,
    dtype: str | None = None,
    revision: str | None = None,
    devices: int = 1,
) -> LanguageModel:
    """Loads a decoder by Hub id or from a folder.

    Args:
        name: a Hub id, or a folder with config.json, safetensors weights and a tokenizer.
        dtype: "float32" or "bfloat16". The default suits the device.
        revision: a branch, tag or commit on the Hub.
        devices: how many devices each layer is split over.
    """
    model = LanguageModel(name, dtype, revision, devices)
    _ = model.programs
    return model
