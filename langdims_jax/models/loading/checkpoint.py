"""A model's files, from the Hugging Face Hub or a folder. Weights are fetched only when needed."""

import concurrent.futures
import functools
import hashlib
import importlib.util
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ml_dtypes

from langdims_jax.errors import InputError
from langdims_jax.models.loading import hub
from langdims_jax.models.loading.lora import ADAPTER_CONFIG, check_adapter, merge_adapter
from langdims_jax.models.loading.tensors import Tensors, read_pytorch, read_safetensors
from langdims_jax.store.identity import digest, file_hash

_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_ADAPTER_SCALING = ("lora_alpha", "alpha_pattern", "use_rslora")
_VOCABULARIES = ("vocab.*", "*.model", "merges.txt")
_TOKENIZER_SETTINGS = ("tokenizer_config.json", "*_tokens*.json", "chat_template.*")
BYTE_TOKENIZER = "ByT5Tokenizer"  # which needs no vocabulary
_PROVENANCE = ("_name_or_path", "transformers_version")
_QUERIES = ("q_proj.weight", "query.weight", "SelfAttention.q.weight")


class _Files:
    """A folder, or a snapshot of the Hub."""

    def __init__(self, name: str | os.PathLike[str], revision: str | None) -> None:
        self.name, self.folder = os.fspath(name), Path(name).expanduser()
        self.revision: str | None = None
        listed = None
        if self.folder.is_dir():
            self.name = str(self.folder.resolve())
        else:
            self.folder, listed = hub.open_snapshot(self.name, revision)
            self.revision = self.folder.name
        # Offline, weights that are not cached are not listed.
        self._listed = set(listed or [path.name for path in self.folder.iterdir()])

    def read_json(self, name: str) -> dict[str, Any]:
        """The file's content, or nothing if there is no such file."""
        path = self.folder / name
        try:
            return json.loads(path.read_bytes()) if path.is_file() else {}
        except ValueError as error:
            raise InputError(f"{path} is not valid JSON: {error}") from error

    def format_among(self, formats: Sequence[str]) -> str | None:
        found = next((x for x in formats if {x, f"{x}.index.json"} & self._listed), None)
        if found and found.endswith(".bin") and not importlib.util.find_spec("torch"):
            raise InputError(
                f"The model {self.name} has only {found}, which needs PyTorch to be read. In "
                "the clone of langdims, run: uv pip install '.[pytorch]'"
            )
        return found

    def weight_files(self, formats: Sequence[str]) -> list[Path]:
        if not (found := self.format_among(formats)):
            where = " in the cache, or on the Hub if that can be reached" if self.revision else ""
            raise InputError(f"The model {self.name} has no {' or '.join(formats)}{where}.")
        shards = self.read_json(f"{found}.index.json").get("weight_map", {}).values()
        names = sorted(set(shards)) or [found]
        if self.revision and not all((self.folder / name).is_file() for name in names):
            hub.download(self.name, self.revision, names)
        return [self.folder / name for name in names]

    def read_tensors(self, formats: Sequence[str]) -> Tensors:
        is_pytorch = self.format_among(formats) == formats[-1]
        return (read_pytorch if is_pytorch else read_safetensors)(self.weight_files(formats))

    def hashes(self, formats: Sequence[str]) -> list[str]:
        def content(path: Path) -> str:
            blob = path.resolve().name  # the Hub's cache names a large file by its SHA-256
            is_hashed = self.revision and re.fullmatch("[0-9a-f]{64}", blob)
            return blob if is_hashed else file_hash(path)

        with concurrent.futures.ThreadPoolExecutor() as pool:
            return sorted(pool.map(content, self.weight_files(formats)))


class Checkpoint:
    """A whole model, or a LoRA adapter together with the base model that it names."""

    def __init__(self, name: str | os.PathLike[str], revision: str | None = None) -> None:
        self._given = self._base = given = _Files(name, revision)
        self.name, self.revision = given.name, given.revision
        self._adapter = given.read_json(ADAPTER_CONFIG)
        if self._adapter:
            check_adapter(self._adapter)
            if not given.format_among(_WEIGHTS):
                self._base = self._open_base()
        self.folder, self.read_json = self._base.folder, self._base.read_json
        if not (self.folder / "config.json").is_file():
            raise InputError(f"The model {self._base.name} has no config.json.")
        self._base.format_among(_WEIGHTS)
        has_own = (given.folder / "tokenizer_config.json").is_file()
        self.tokenizer_folder = given.folder if has_own else self.folder

    def _open_base(self) -> _Files:
        if not (base := self._adapter.get("base_model_name_or_path")):
            raise InputError(f"The {ADAPTER_CONFIG} of {self.name} has no base_model_name_or_path.")
        try:
            return _Files(base, self._adapter.get("revision"))
        except InputError as error:
            raise InputError(f"The adapter {self.name} needs its base model. {error}") from error

    @functools.cached_property
    def end_tokens(self) -> frozenset[int]:
        stated = (
            self.read_json(f"{x}config.json").get("eos_token_id") for x in ("generation_", "")
        )
        return frozenset(n for x in stated for n in ([x] if isinstance(x, int) else x or ()))

    @functools.cached_property
    def tensors(self) -> Tensors:
        tensors = self._base.read_tensors(_WEIGHTS)
        if not self._adapter:
            return tensors
        return merge_adapter(tensors, self._given.read_tensors(_ADAPTER_WEIGHTS), self._adapter)

    @functools.cached_property
    def tokenizer_hash(self) -> str:
        """Of the vocabulary, the special tokens and the chat template."""
        folder = self.tokenizer_folder
        whole = ["tokenizer.json"] if (folder / "tokenizer.json").is_file() else _VOCABULARIES
        found = [x for name in whole for x in folder.glob(name) if x.is_file()]
        is_bytes = self.read_json("tokenizer_config.json").get("tokenizer_class") == BYTE_TOKENIZER
        if not found and not is_bytes:
            raise InputError(f"The model in {folder} has no tokenizer.json.")
        found += [x for name in _TOKENIZER_SETTINGS for x in folder.glob(name)]
        return digest({path.name: file_hash(path) for path in found})

    @functools.cached_property
    def network_hash(self) -> str:
        """Of every tensor and of the config: all that turns tokens into states."""
        _ = self.tensors  # which names a file that is missing or damaged
        parts = [self._base.hashes(_WEIGHTS), self._settings("config.json")]
        if self._adapter:
            scaling = {key: self._adapter.get(key) for key in _ADAPTER_SCALING}
            parts += [self._given.hashes(_ADAPTER_WEIGHTS), scaling]
        return digest(parts)

    @functools.cached_property
    def fingerprint(self) -> str:
        """Changes with anything in the model's files that can change a result."""
        decoding = map(self._settings, ("generation_config.json", "preparation.json"))
        return digest([self.network_hash, self.tokenizer_hash, *decoding])

    @functools.cached_property
    def former_fingerprint(self) -> str:
        """What releases up to 0.4 knew a model by: parts of its first and last query projection."""
        names = [name for name in self.tensors.shapes if name.endswith(_QUERIES)]
        names.sort(key=lambda name: (len(name), name))
        found = hashlib.sha256()
        for name in names[:1] + names[-1:]:
            found.update(self.tensors.read(name)[:64].astype(ml_dtypes.bfloat16).tobytes())
        return found.hexdigest()[:16]

    def _settings(self, name: str) -> dict[str, Any]:
        return {key: x for key, x in self.read_json(name).items() if key not in _PROVENANCE}
