"""Merges a PEFT LoRA adapter into its base model's tensors, each when it is read."""

import functools
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from langdims_jax.errors import InputError
from langdims_jax.models.loading.tensors import Tensors

ADAPTER_CONFIG = "adapter_config.json"
# These are implemented, or only say how the adapter was trained and which tensors it has.
_KNOWN = re.compile(
    r"r|(rank|alpha|layers)_pattern|lora_(alpha|dropout)|use_(rslora|dora)|bias|modules_to_save|"
    r"(target|exclude)_modules|layers_to_transform|base_model_name_or_path|revision|task_type|"
    r"peft_version|auto_mapping|inference_mode|megatron_core|qalora_group_size|eva_config|"
    r"runtime_config|unsloth.*"
)
# The other ways to start change the base model's weights, which the adapter then presumes.
_FIXED: dict[str, list[Any]] = {
    "peft_type": ["LORA"],
    "init_lora_weights": [True, "gaussian", "eva", "orthogonal"],
}
_PART = re.compile(r"(.*)\.lora_(embedding_[AB]|[AB]|magnitude_vector)(?:\.weight)?")
_EMBEDDING, _HEAD = "embed_tokens.weight", "lm_head.weight"


def check_adapter(options: Mapping[str, Any]) -> None:
    if refused := [
        f"{key}={value!r}"
        for key, value in options.items()
        if value and not _KNOWN.fullmatch(key) and value not in _FIXED.get(key, ())
    ]:
        raise InputError(
            f"{ADAPTER_CONFIG} sets options that are not implemented: {'; '.join(refused)}"
        )


def merge_adapter(base: Tensors, adapter: Tensors, options: Mapping[str, Any]) -> Tensors:
    shapes, readers = dict(base.shapes), dict(base.readers)
    stored = {_plain(name): name for name in shapes}
    adapter = adapter.renamed(lambda name: name.removeprefix("base_model.model."))
    modules: dict[str, dict[str, str]] = {}

    def target(name: str) -> str:
        if _plain(name) not in stored:
            raise InputError(f"The adapter changes {name}, which its base model lacks.")
        return stored[_plain(name)]

    # As in PEFT, a tied head keeps the embedding's own values, unless the adapter changes it too.
    ends = ("lm_head.", "embed_tokens.")
    if (
        _HEAD not in stored
        and _EMBEDDING in stored
        and any(_plain(x).startswith(ends) for x in adapter.shapes)
    ):
        stored[_HEAD] = _HEAD
        shapes[_HEAD], readers[_HEAD] = shapes[stored[_EMBEDDING]], readers[stored[_EMBEDDING]]
    for name in adapter.shapes:
        if part := _PART.fullmatch(name):
            modules.setdefault(part[1], {})[part[2]] = name
        else:
            whole = target(name.replace(".base_layer.", "."))
            shapes[whole], readers[whole] = adapter.shapes[name], adapter.readers[name]
    for module, parts in modules.items():
        whole, is_table = target(f"{module}.weight"), "embedding_A" in parts
        down, up = (
            adapter.shapes.get(parts.get("embedding_" * is_table + x, ""), ()) for x in "AB"
        )
        outputs, inputs = shapes[whole][:: -1 if is_table else 1]
        if not down or (down, up) != ((down[0], inputs), (outputs, down[0])):
            raise InputError(f"The adapter's {module} does not fit its base model's.")
        if is_table and "magnitude_vector" in parts:
            raise InputError(f"use_dora is not implemented for an embedding, such as {module}.")
        alphas = (options.get("alpha_pattern") or {}).items()
        matching = (alpha for key, alpha in alphas if re.fullmatch(rf"(.*\.)?({key})", module))
        alpha = next(matching, options.get("lora_alpha", 8))
        scale = alpha / down[0] ** (0.5 if options.get("use_rslora") else 1)
        readers[whole] = functools.partial(_merged, readers[whole], adapter, parts, scale)
    return Tensors(shapes, readers)


def _plain(name: str) -> str:
    """Files and modules nest a model that also sees in different ways."""
    return re.sub(r"^((language_)?model\.)+", "", name)


def _merged(read: Any, adapter: Tensors, parts: Mapping[str, str], scale: float) -> np.ndarray:
    own = {part: adapter.read(name).astype(np.float32) for part, name in parts.items()}
    if "embedding_A" in own:
        return read() + scale * own["embedding_A"].T @ own["embedding_B"].T
    merged = read() + scale * own["B"] @ own["A"]
    if "magnitude_vector" in own:
        merged *= (own["magnitude_vector"].ravel() / np.linalg.norm(merged, axis=1))[:, None]
    return merged
