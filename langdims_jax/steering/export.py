"""A control for use outside JAX: PyTorch hooks, or a control vector for llama.cpp."""

import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from langdims_jax.data.languages import spellings
from langdims_jax.errors import InputError
from langdims_jax.models.sites import Site
from langdims_jax.steering.control import Control
from langdims_jax.steering.edits import Steering
from langdims_jax.steering.recipe import EXPORT_FORMATS, require_choice
from langdims_jax.steering.requests import resolve
from langdims_jax.store.files import Fields, write_atomically
from langdims_jax.store.identity import Identity
from langdims_jax.store.record import claim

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
    control: Control, out: str | os.PathLike[str], format: str, lang: str | None = None
) -> Path:
    """Writes "pytorch" hooks, for `lang` or all languages, or one language's "gguf" vector."""
    require_choice("format", format, EXPORT_FORMATS)
    path, takes_all = Path(out).expanduser(), format == "pytorch" and lang is None
    codes = list(control.languages) if takes_all else [control.resolve(lang)]
    if not all(len(control[code].indices) for code in codes):
        raise InputError("This control edits no states, so there is nothing to export.")
    content = _hooks(control, codes) if format == "pytorch" else _gguf(control, codes[0])
    settings = {"control": control.digest(), "format": format, "langs": codes}
    with claim(path, Identity(settings, {"model": control.model})):
        write_atomically(path, content)
    for code in codes:
        control.warn_if_it_failed(code)
    return path


def _parts(control: Control, code: str) -> Iterator[tuple[Site, int, np.ndarray, np.ndarray]]:
    spec = resolve(Steering(code), control)
    language, alpha = spec.language, np.float32(spec.alpha)
    for site, layer, entries in spec.parts():
        yield site, layer, language.indices[entries], alpha * language.values[entries].astype("f4")


def _hooks(control: Control, codes: list[str]) -> bytes:
    def edits(code: str) -> Iterator[Fields]:
        for site, layer, indices, values in _parts(control, code):
            module = _MODULES[site]
            if site == Site.PRE_MLP and control.model["family"].startswith("gemma"):
                module = ".pre_feedforward_layernorm"
            yield {
                "module": f"layers.{max(layer - 1, 0)}{module}",
                "before": site == Site.PRE_MLP or layer == 0,
                "operation": control[code].operation,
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

    parts, operation = list(_parts(control, code)), control[code].operation
    faults = {
        "overwrites": operation == "overwrite",
        "restores the norm": operation == "add_keeping_norm",
        f"edits only the {control.positions}": control.positions != "both",
        "edits below layer 2": any(layer < 2 for _, layer, *_ in parts),
    }
    if reason := next((text for text, applies in faults.items() if applies), None):
        raise InputError(
            f"A GGUF control vector can only add to every token, from layer 2 on, but this control "
            f"{reason}. Find one with --method=distilled or diffmean, or use --format=pytorch."
        )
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
