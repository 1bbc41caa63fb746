"""Writes a Hugging Face folder that transformers and `translate` read alike."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from tokenizers import Tokenizer as Pipeline

from langdims_jax.models.t5.network import HEAD
from langdims_jax.models.t5.weights import Arrays, Blueprint
from langdims_jax.runtime.translate.model import barred_tokens
from langdims_jax.store.files import Fields, drafting, remove_drafts, write_atomically, write_json

_BEAMS = 4


def write_weights(folder: Path, blueprint: Blueprint, weights: Arrays) -> None:
    remove_drafts(path := folder / "model.safetensors")
    with drafting(path) as draft:
        safetensors.numpy.save_file(blueprint.tensors(weights), draft, {"format": "pt"})


def write_description(
    folder: Path, raw: Fields, blueprint: Blueprint, pipeline: Pipeline, task: str, longest: int
) -> None:
    """Everything but the weights. `raw` is the config.json that the run began with, and `longest`
    the length of its longest target."""
    config, pad = blueprint.config, raw.get("pad_token_id") or 0
    unknown = json.loads(pipeline.to_str())["model"]["unk_id"]
    barred = barred_tokens(pipeline, config.vocab_size)
    barred[list(pipeline.get_added_tokens_decoder())] = barred[[pad, unknown]] = True
    barred[config.end_token] = False
    ids = {"pad": pad, "eos": config.end_token, "decoder_start": config.start_token}
    tokens = {f"{name}_token_id": token for name, token in ids.items()}
    stale = ("torch_dtype", "tokenizer_class", "_name_or_path", "max_length", "num_beams")
    is_scaled = config.logit_scale != 1
    files: dict[str, Any] = {
        "config.json": {
            **{key: value for key, value in raw.items() if key not in stale},
            **tokens,
            "vocab_size": config.vocab_size,
            "dtype": "float32",
            "tie_word_embeddings": HEAD not in blueprint.weights,
            **({"scale_decoder_outputs": is_scaled} if raw["model_type"] == "t5" else {}),
            "task_specific_params": {"translation": {"prefix": task}},
        },
        "generation_config.json": {
            **tokens,
            "max_new_tokens": max(128, 2 * longest),
            "num_beams": _BEAMS,
            "suppress_tokens": np.flatnonzero(barred).tolist(),
        },
        # T5's own tokenizer class would rebuild the pipeline, and lose a changed normaliser.
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "pad_token": pipeline.id_to_token(pad),
            "eos_token": pipeline.id_to_token(config.end_token),
            "unk_token": pipeline.id_to_token(unknown),
            "model_input_names": ["input_ids", "attention_mask"],
            "clean_up_tokenization_spaces": False,
        },
    }
    for name, content in files.items():
        write_json(folder / name, content)
    write_atomically(folder / "tokenizer.json", pipeline.to_str().encode())
