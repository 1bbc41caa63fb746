"""A control that adds vectors, as a PEFT adapter of rank 1 on each edited block's `down_proj`.

The adapter's output side is the vector. Its input side is fitted by ridge regression to read 1 from
the MLP's units on ordinary tokens, and 0 on the first, which the control leaves alone.
"""

import json
import logging

import numpy as np
import safetensors.numpy
from jaxtyping import Float

from langdims_jax.data.corpus import read_corpus
from langdims_jax.data.downloads import QUESTIONS, SAMPLE
from langdims_jax.data.languages import ENGLISH
from langdims_jax.errors import InputError
from langdims_jax.models.decoder.families import TEXT_MODELS
from langdims_jax.models.sites import Site
from langdims_jax.runtime.decoding import Decoding
from langdims_jax.runtime.generate.completing import complete
from langdims_jax.runtime.model import LanguageModel
from langdims_jax.runtime.packed_batch import PADDING
from langdims_jax.runtime.states.reading import read, require_finite
from langdims_jax.steering.control import Control
from langdims_jax.steering.export.parts import applied_parts, require_plain_addition
from langdims_jax.steering.requests import specs_for, steered_requests
from langdims_jax.steering.templates import TEMPLATES, fill_template

LORA_FILES = ("adapter_model.safetensors", "adapter_config.json")
_PROMPTS, _DECODING = 100, Decoding(max_new_tokens=32, repetition_penalty=1.1)
_RIDGES = np.logspace(-3, 2, 6)  # in units of the median squared norm of a token's units
logger = logging.getLogger(__name__)


class LoraFit:
    """Making one checks the control and the model, and reads no weights."""

    def __init__(self, model: LanguageModel | None, control: Control, code: str) -> None:
        if model is None:
            raise InputError("A LoRA adapter is fitted to the model, so give the model too.")
        require_plain_addition("A LoRA adapter", control, code, lowest=1)
        if model.config.gemma_block or model.config.routing:
            raise InputError(
                "This model's MLPs do not write straight to the residual stream, so no adapter on "
                "them can add a vector. Use --format=pytorch."
            )
        self._model, self._control, self._code = model, control, code
        (self._spec,) = specs_for(model, 1, control, code, allow_other_weights=False)

    def files(self) -> tuple[bytes, bytes]:
        """The content of `LORA_FILES`."""
        checkpoint, parts = self._model.checkpoint, list(applied_parts(self._control, self._code))
        is_nested = checkpoint.read_json("config.json")["model_type"] in TEXT_MODELS
        blocks = "model.language_model.layers" if is_nested else "model.layers"
        modules = [f"{blocks}.{layer - 1}.mlp.down_proj" for _, layer, *_ in parts]
        units, wanted = self._read_units([layer for _, layer, *_ in parts])
        tensors = {}
        for module, own, (_, layer, indices, values) in zip(modules, units, parts, strict=True):
            vector = np.zeros((self._model.config.width, 1), np.float32)
            vector[indices, 0] = values
            tensors[f"base_model.model.{module}.lora_A.weight"] = _fit(own, wanted, layer)
            tensors[f"base_model.model.{module}.lora_B.weight"] = vector
        options = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": checkpoint.name,
            "revision": checkpoint.revision,
            "r": 1,
            "lora_alpha": 1,
            "bias": "none",
            "inference_mode": True,
            "target_modules": ["down_proj"],
            "layers_to_transform": [layer - 1 for _, layer, *_ in parts],
        }
        return safetensors.numpy.save(tensors, {"format": "pt"}), json.dumps(
            options, indent=2
        ).encode()

    def _prompts(self) -> list[list[int]]:
        """Built-in sentences or questions, in the form that the control was found on."""
        control, settings = self._control, self._control.record.get("settings", {})
        folder = QUESTIONS if settings.get("task") == "chat" else SAMPLE
        corpus = read_corpus(folder, [ENGLISH], optional=[source := control.source_lang])
        texts = corpus[source if corpus.has(source) else ENGLISH][:_PROMPTS]
        template = settings.get("template", "{source}")
        if template.casefold() not in TEMPLATES and template.count("{") > 1:
            template = "{source}"  # it has fields that only its own table fills
        # Some stand bare, so that the fit holds for other first tokens and other prompts too.
        filled = [fill_template(template, x, source_lang=source) for x in texts[len(texts) // 4 :]]
        return self._model.encode(texts[: len(texts) // 4]) + self._model.encode(
            filled, control.chat
        )

    def _read_units(
        self, layers: list[int]
    ) -> tuple[list[Float[np.ndarray, "tokens units"]], Float[np.ndarray, " tokens"]]:
        """Each layer's input to `down_proj` along steered outputs, and what it should read as."""
        model, prompts = self._model, self._prompts()
        limits, specs = [_DECODING.max_new_tokens] * len(prompts), [self._spec] * len(prompts)
        edit, requests = steered_requests(model.config, prompts, specs, limits)
        logger.info("Fitting the adapter along %d steered outputs", len(prompts))
        outputs = sorted(complete(model, requests, _DECODING, edit))
        texts = [prompts[done.request] + done.tokens for done in outputs]
        edit_ids, sites = [x.edit_ids for x in requests], (Site.ACTIVATION, Site.UP)
        units, wanted = [list[np.ndarray]() for _ in layers], []
        for states, owners, positions in read(model, texts, edit, edit_ids, sites, max(layers)):
            real = owners != PADDING
            wanted.append((positions[real] > 0) | self._control.edit_first_token)
            for own, layer in zip(units, layers, strict=True):
                own.append(np.asarray(states[sites[0], layer] * states[sites[1], layer])[real])
        return [require_finite(np.concatenate(x)) for x in units], np.concatenate(wanted).astype(
            float
        )


def _fit(
    units: Float[np.ndarray, "tokens units"], wanted: Float[np.ndarray, " tokens"], layer: int
) -> Float[np.ndarray, "1 units"]:
    from sklearn.linear_model import RidgeCV  # a second to import

    scale = np.median(np.square(units).sum(1))
    fit = RidgeCV(_RIDGES * scale, fit_intercept=False).fit(units.astype(float), wanted)
    logger.info(
        "Layer %d: held-out tokens get the vector to within %.0f%%",
        layer,
        100 * np.sqrt(-fit.best_score_),
    )
    return fit.coef_[None].astype(np.float32)
