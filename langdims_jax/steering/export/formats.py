"""Writes a control as PyTorch hooks, a control vector for llama.cpp, or a LoRA adapter."""

import json
import logging
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from langdims_jax.data.languages import spellings
from langdims_jax.errors import InputError
from langdims_jax.models.sites import Site
from langdims_jax.runtime.model import LanguageModel
from langdims_jax.steering.control import Control
from langdims_jax.steering.export.lora import LORA_FILES, LoraFit
from langdims_jax.steering.export.parts import applied_parts, require_plain_addition
from langdims_jax.steering.recipe import EXPORT_FORMATS, ON_DRIFT, require_choice
from langdims_jax.store.files import Fields, write_atomically
from langdims_jax.store.identity import Identity
from langdims_jax.store.record import claim

_log = logging.getLogger(__name__)
_MODULES = {
    Site.RESIDUAL: "",
    Site.PRE_MLP: ".post_attention_layernorm",  # its input, which is changed in place
    Site.QUERY: ".self_attn.q_proj",
    Site.KEY: ".self_attn.k_proj",
    Site.VALUE: ".self_attn.v_proj",
    Site.ATTENTION_OUT: ".self_attn.o_proj",
    Site.GATE: ".mlp.gate_proj",
    Site.UP: ".mlp.up_proj",
    Site.DOWN: ".mlp.down_proj",
    Site.ACTIVATION: ".mlp.act_fn",
}


def export_control(
    control: Control,
    out: str | os.PathLike[str],
    format: str,
    lang: str | None = None,
    *,
    model: LanguageModel | None = None,
) -> Path:
    """Writes "pytorch" hooks, for `lang` or all languages; or for one language a "gguf" vector, or
    a "lora" folder, which needs the `model`."""
    require_choice("format", format, EXPORT_FORMATS)
    path, takes_all = Path(out).expanduser(), format == "pytorch" and lang is None
    codes = list(control.languages) if takes_all else [control.resolve(lang)]
    if not all(len(control[code].indices) for code in codes):
        raise InputError("This control edits no states, so there is nothing to export.")
    settings = {"control": control.digest(), "format": format, "langs": codes}
    identity = Identity(settings, {"model": control.model})
    if format == "lora":
        adapter = LoraFit(model, control, codes[0])
        with claim(path, identity, path / "langdims.json", [path / x for x in LORA_FILES]):
            for name, content in zip(LORA_FILES, adapter.files(), strict=True):
                write_atomically(path / name, content)
    else:
        content = _hooks(control, codes) if format == "pytorch" else _gguf(control, codes[0])
        with claim(path, identity):
            write_atomically(path, content)
    if control.protect or control.steer == ON_DRIFT:
        _log.warning("The export always steers: it neither pauses in code nor waits for a drift.")
    for code in codes:
        control.warn_if_it_failed(code)
    return path


def _hooks(control: Control, codes: list[str]) -> bytes:
    def edits(code: str) -> Iterator[Fields]:
        for site, layer, indices, values in applied_parts(control, code):
            module = _MODULES[site]
            if site == Site.PRE_MLP and control.model["family"].startswith("gemma"):
                module = ".pre_feedforward_layernorm"
            yield {
                "module": f"layers.{max(layer - 1, 0)}{module}",
                "before": site == Site.PRE_MLP or layer == 0,
                "operation": control[code].operation,
                "alpha": control[code].alpha,
                "indices": indices.tolist(),
                "values": values.tolist(),
            }

    content = {
        "model": control.model["name"],
        "positions": control.positions,
        "edit_first_token": control.edit_first_token,
        "names": {name: code for code in codes for name in spellings(code)},
        "languages": {code: list(edits(code)) for code in codes},
    }
    source = Path(__file__).with_name("hook.py").read_text("utf-8")
    return source.replace('json.loads("{}")', f"json.loads({json.dumps(content)!r})").encode()


def _gguf(control: Control, code: str) -> bytes:
    import gguf

    parts = list(applied_parts(control, code))
    require_plain_addition("A GGUF control vector", control, code, lowest=2)
    with tempfile.TemporaryDirectory() as folder:
        writer = gguf.GGUFWriter(path := Path(folder, "vector"), "controlvector")
        writer.add_string("controlvector.model_hint", control.model["family"])
        writer.add_uint32("controlvector.layer_count", len(parts))
        for _, layer, indices, values in parts:
            direction = np.zeros(control.model["width"], np.float32)
            direction[indices] = values
            writer.add_tensor(f"direction.{layer - 1}", direction)  # it counts blocks from 0
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path.read_bytes()
