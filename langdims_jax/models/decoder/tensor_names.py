"""Finds a decoder's tensors in a checkpoint, under the names that its modules use."""

import functools
import re

import numpy as np

from langdims_jax.models.decoder.config import DecoderConfig
from langdims_jax.models.loading.tensors import Tensors

_OTHER_SENSES = re.compile(
    r"(vision_tower|audio_tower|multi_modal_projector|embed_(vision|audio))\."
)
_HEADLESS = ("embed_tokens", "per_layer_", "layers.", "norm.")
_KEYS = re.compile(r"model\.layers\.(\d+)\.self_attn\.[kv]_")
_EXPERT = re.compile(r"(.*\.experts)\.\d+\.(gate|up|down)_proj\.weight")


def decoder_tensors(stored: Tensors, config: DecoderConfig) -> Tensors:
    """It finds the text model of one that also sees, and a decoder that was saved headless."""

    def rename(name: str) -> str | None:
        if _OTHER_SENSES.search(name):
            return None
        name = name.replace("language_model.", "")
        name = f"model.{name}" if name.startswith(_HEADLESS) else name
        # Gemma 4's files keep the key projections of layers that read another's keys.
        keys, first_keyless = _KEYS.match(name), config.layers - config.keyless_layers
        return None if keys and first_keyless <= int(keys[1]) < config.layers else name

    return _with_stacked_experts(stored.renamed(rename))


def _with_stacked_experts(tensors: Tensors) -> Tensors:
    """Qwen's files have three tensors for each expert, and the module two for all of them."""
    shapes, readers = dict(tensors.shapes), dict(tensors.readers)
    for name in {found[1] for found in map(_EXPERT.fullmatch, tensors.shapes) if found}:
        for kinds in (("gate", "up"), ("down",)):
            parts, count = list[str](), 0
            while shapes.keys() >= {*(own := [f"{name}.{count}.{x}_proj.weight" for x in kinds])}:
                parts, count = parts + own, count + 1
            if len({shapes[part] for part in parts}) == 1:  # or else the mismatch is reported
                *_, (rows, columns) = map(shapes.pop, parts)
                whole = f"{name}.{'_'.join(kinds)}_proj"
                shapes[whole] = count, len(kinds) * rows, columns
                readers[whole] = functools.partial(_stack, tensors, parts, shapes[whole])
    return Tensors(shapes, readers)


def _stack(tensors: Tensors, names: list[str], shape: tuple[int, ...]) -> np.ndarray:
    return np.stack([tensors.read(name) for name in names]).reshape(shape)
