"""A control: each language's edit, and its safetensors file."""

import dataclasses
import functools
import json
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from jaxtyping import Float, Int, Int8

from langdims_jax.data.languages import ENGLISH, language_code, language_name
from langdims_jax.errors import InputError
from langdims_jax.models.loading.checkpoint import Checkpoint
from langdims_jax.models.sites import Site
from langdims_jax.runtime.model import LanguageModel
from langdims_jax.steering.recipe import ALWAYS, POSITIONS, SITES, STEER, require_choice
from langdims_jax.steering.templates import with_language
from langdims_jax.store.files import write_atomically
from langdims_jax.store.identity import digest

FORMAT, VERSION = "langdims-control", 4
logger = logging.getLogger(__name__)
OPERATIONS = ("overwrite", "add", "add_keeping_norm", "clamp")


@dataclasses.dataclass(frozen=True, eq=False)
class LanguageControl:
    """For the paper's method, hidden[indices] = alpha * values at `layer`.

    Attributes:
        indices: dimensions, from the most telling down, or neurons.
        layer: None if the method has no one layer.
        places: the `Site` and layer of each index, if they differ. Then `layer` picks among them.
        operation: "overwrite", "add", "add_keeping_norm", or "clamp", which replaces the state's
            component along the values with them, and for which alpha is the share of that move.
        template: a text that each prompt is put into, as its {source}.
        cost: perplexities and KL divergences on held-out text, if they were measured.
        evidence: for each token, how strongly it shows a drift into the source language.
    """

    indices: Int[np.ndarray, " k"]
    values: Float[np.ndarray, " k"]
    layer: int | None
    alpha: float
    barred: list[int] = dataclasses.field(default_factory=list)  # massive-activation dimensions
    tuning: dict[str, Any] | None = None  # None if layer and alpha were both given
    places: Int[np.ndarray, "k 2"] | None = None
    operation: str = "overwrite"
    template: str | None = None
    cost: dict[str, float | None] | None = None
    evidence: Int8[np.ndarray, " vocab"] | None = None

    def __post_init__(self) -> None:
        require_choice("A control's operation", self.operation, OPERATIONS)
        if not np.isfinite(self.values).all() or not np.isfinite(self.alpha):
            raise InputError("The control holds NaN or infinity. Find it again.")
        if np.shape(self.values) != np.shape(self.indices) or np.min(self.indices, initial=0) < 0:
            raise InputError("A control needs one value for each index, and no index below 0.")

    def having(self, **fields: Any) -> LanguageControl:
        return dataclasses.replace(self, **fields)

    @functools.cached_property
    def by_place(self) -> dict[tuple[int, int], Int[np.ndarray, " entries"]]:
        """For each (site, layer) in `places`, which of the entries belong there."""
        entries: dict[tuple[int, int], list[int]] = {}
        for entry, (site, layer) in enumerate([] if self.places is None else self.places.tolist()):
            entries.setdefault((site, layer), []).append(entry)
        return {place: np.array(each) for place, each in entries.items()}

    @property
    def size(self) -> int:
        """How many values it applies."""
        if self.places is None or self.layer is None:
            return len(self.indices)
        return int((self.places[:, 1] == self.layer).sum())

    @property
    def works(self) -> bool | None:
        """Whether the tuned setting steered held-out sentences; None if it was not tuned."""
        return self.tuning["works"] if self.tuning else None


NO_EDIT = LanguageControl(np.zeros(0, np.int32), np.zeros(0, np.float32), None, 1.0)


def adding(
    shifts: Float[np.ndarray, "layers+1 width"], layers: np.ndarray, indices: np.ndarray
) -> LanguageControl:
    """The edit that adds these entries of `shifts` to the residual stream."""
    places = np.stack([np.full_like(layers, Site.RESIDUAL), layers], axis=1, dtype=np.int32)
    values, indices = shifts[layers, indices], indices.astype(np.int32)
    return NO_EDIT.having(indices=indices, values=values, places=places, operation="add")


@dataclasses.dataclass(frozen=True, eq=False)
class Control:
    """What steers one model into each of some languages. Index it by language."""

    languages: Mapping[str, LanguageControl]
    model: Mapping[str, Any]
    site: str = "residual"
    positions: str = "both"
    record: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # how it was found
    edit_first_token: bool = False
    steer: str = ALWAYS
    protect: bool = False  # code, JSON, URLs, and copied names and numbers

    def __post_init__(self) -> None:
        require_choice("A control's site", self.site, SITES)
        require_choice("A control's positions", self.positions, POSITIONS)
        require_choice("A control's steer", self.steer, STEER)

    @property
    def chat(self) -> bool:
        """Whether it was found on prompts in the model's chat template."""
        return self.record.get("settings", {}).get("chat", False)

    @property
    def source_lang(self) -> str:
        return self.record.get("settings", {}).get("source_lang", ENGLISH)

    def instruction(self, lang: str) -> str | None:
        """For a chat control, the template that names the language."""
        settings = self.record.get("settings", {})
        if settings.get("task") != "chat":
            return None
        return with_language(settings["named_template"], self.resolve(lang), self.source_lang)

    def __getitem__(self, lang: str) -> LanguageControl:
        return self.languages[self.resolve(lang)]

    def resolve(self, lang: str | None) -> str:
        """The code of a language that the control holds. None stands for its only one."""
        held = ", ".join(self.languages)
        if lang is None and len(self.languages) > 1:
            raise InputError(f"The control holds {held}; give a lang.")
        code = next(iter(self.languages)) if lang is None else language_code(lang)
        if code not in self.languages:
            raise InputError(f"The control has no {language_name(code)}, only {held}.")
        return code

    def require_fit(self, model: LanguageModel, other_weights: bool = False) -> None:
        """Refuses a model of another shape, or unless `other_weights`, with other weights."""
        misfit = f"The control was found on {self.model['name']} and does not fit "
        for key, value in _shape(model).items():
            if self.model[key] != value:
                raise InputError(
                    f"{misfit}{model.checkpoint.name}: {key} is {value}, not {self.model[key]}."
                )
        if not other_weights and not self._was_found_on(model.checkpoint):
            raise InputError(
                f"{misfit}{model.checkpoint.name}: the weights differ, or config.json does. If one "
                "is fine-tuned or converted from the other, allow_other_weights applies it anyway."
            )

    def warn_if_it_failed(self, code: str) -> None:
        if self[code].works is False:
            logger.warning("No setting worked for %s when this was tuned.", language_name(code))

    def _was_found_on(self, checkpoint: Checkpoint) -> bool:
        if "network" in self.model:
            return self.model["network"] == checkpoint.network_hash
        return self.model["fingerprint"] == checkpoint.former_fingerprint  # before version 3

    def digest(self) -> str:
        """Changes whenever the control would steer differently."""
        languages = {
            code: [each.indices.tolist(), each.values.tolist(), each.layer, each.alpha]
            for code, each in self.languages.items()
        }
        # What version 1 lacked counts only where it is used, so that older generations resume.
        extras = [
            [code, each.places is None or each.places.tolist(), each.operation, each.template]
            for code, each in self.languages.items()
            if each.places is not None or each.operation != "overwrite" or each.template
        ]
        first_token = ["first token"] * self.edit_first_token
        guarded = [self.steer, self.protect] * (self.protect or self.steer != ALWAYS)
        evidence = [x.evidence.tolist() for x in self.languages.values() if x.evidence is not None]
        return digest(
            [languages, self.site, self.positions, *extras, *first_token, *guarded, *evidence]
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        tensors, languages = {}, {}
        for code, language in self.languages.items():
            fields = languages[code] = dataclasses.asdict(language)
            tensors[f"{code}.indices"] = np.ascontiguousarray(fields.pop("indices"), np.int32)
            tensors[f"{code}.values"] = np.ascontiguousarray(fields.pop("values"), np.float32)
            if (places := fields.pop("places")) is not None:
                tensors[f"{code}.places"] = np.ascontiguousarray(places, np.int32)
            if (evidence := fields.pop("evidence")) is not None:
                tensors[f"{code}.evidence"] = np.ascontiguousarray(evidence, np.int8)
        metadata = {
            "format": FORMAT,
            "version": str(VERSION),
            "site": self.site,
            "positions": self.positions,
            "edit_first_token": json.dumps(self.edit_first_token),
            "steer": self.steer,
            "protect": json.dumps(self.protect),
            "model": json.dumps(self.model),
            "languages": json.dumps(languages),
            "record": json.dumps(self.record),
        }
        write_atomically(Path(path), safetensors.numpy.save(tensors, metadata))


def model_record(model: LanguageModel) -> dict[str, Any]:
    return {**model.describe(), "network": model.checkpoint.network_hash, **_shape(model)}


def _shape(model: LanguageModel) -> dict[str, Any]:
    return {key: getattr(model.config, key) for key in ("family", "width", "layers")}


def load_control(path: str | os.PathLike[str]) -> Control:
    """Reads a file that `find` or `Control.save` wrote, in this release or an earlier one."""
    try:
        with safetensors.safe_open(path, "np") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != FORMAT:
                raise InputError("It is not a langdims control.")
            if int(metadata["version"]) > VERSION:
                raise InputError("It comes from a newer langdims; upgrade to read it.")
            fields = json.loads(metadata["languages"])
            for name in file.offset_keys():
                code, _, field = name.rpartition(".")
                fields[code][field] = file.get_tensor(name)
        model, record = json.loads(metadata["model"]), json.loads(metadata["record"])
        languages = {code: LanguageControl(**each) for code, each in fields.items()}
        first, protect = (
            json.loads(metadata.get(x, "false")) for x in ("edit_first_token", "protect")
        )
        where, steer = (metadata["site"], metadata["positions"]), metadata.get("steer", ALWAYS)
        return Control(languages, model, *where, record, first, steer, protect)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    except (OSError, ValueError, LookupError, TypeError, safetensors.SafetensorError) as error:
        raise InputError(
            f"{path} is not a readable control file ({error}). If it is damaged, put back a copy, "
            "or delete it and run find again."
        ) from error
