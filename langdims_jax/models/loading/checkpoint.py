"""A model's files, from the Hugging Face Hub or a folder. Weights are fetched only when needed."""

import concurrent.futures
import functools
import hashlib
import importlib.util
import json
import os
import re
from pathlib import Path
from typing import Any

import ml_dtypes

from langdims_jax.errors import InputError
from langdims_jax.models.loading import hub
from langdims_jax.models.loading.tensors import Tensors, read_pytorch, read_safetensors
from langdims_jax.store.identity import digest, file_hash

_PYTORCH = "pytorch_model.bin"
_READERS = {"model.safetensors": read_safetensors, _PYTORCH: read_pytorch}
_VOCABULARIES = ("vocab.*", "*.model", "merges.txt")
_TOKENIZER_SETTINGS = ("tokenizer_config.json", "*_tokens*.json", "chat_template.*")
_PROVENANCE = ("_name_or_path", "transformers_version")
_QUERIES = ("q_proj.weight", "query.weight", "SelfAttention.q.weight")


class Checkpoint:
    def __init__(self, name: str | os.PathLike[str], revision: str | None = None) -> None:
        self.name = os.fspath(name)
        self.folder = Path(name).expanduser()
        self.revision: str | None = None
        files = None
        if self.folder.is_dir():
            self.name = str(self.folder.resolve())
        else:
            self.folder, files = hub.open_snapshot(self.name, revision)
            self.revision = self.folder.name
        if not (self.folder / "config.json").is_file():
            raise InputError(f"The model {self.name} has no config.json.")
        files = files or [path.name for path in self.folder.iterdir()]
        # Safetensors if the model has them. Offline, weights that are not cached are not listed.
        self._format = next((x for x in _READERS if {x, f"{x}.index.json"} & set(files)), None)
        if self._format == _PYTORCH and not importlib.util.find_spec("torch"):
            raise InputError(
                f"The model {self.name} has only {_PYTORCH}, which needs PyTorch to be read. In "
                "the clone of langdims, run: uv pip install '.[pytorch]'"
            )

    def read_json(self, name: str) -> dict[str, Any]:
        """The file's content, or nothing if the model has no such file."""
        path = self.folder / name
        try:
            return json.loads(path.read_bytes()) if path.is_file() else {}
        except ValueError as error:
            raise InputError(f"{path} is not valid JSON: {error}") from error

    @functools.cached_property
    def end_tokens(self) -> frozenset[int]:
        stated = (
            self.read_json(f"{x}config.json").get("eos_token_id") for x in ("generation_", "")
        )
        return frozenset(n for x in stated for n in ([x] if isinstance(x, int) else x or ()))

    @functools.cached_property
    def tensors(self) -> Tensors:
        paths = self._weight_files
        return _READERS[self._format or ""](paths)

    @functools.cached_property
    def tokenizer_hash(self) -> str:
        """Of the vocabulary, the special tokens and the chat template."""
        whole = ["tokenizer.json"] if (self.folder / "tokenizer.json").is_file() else _VOCABULARIES
        found = [x for name in whole for x in self.folder.glob(name) if x.is_file()]
        if not found:
            raise InputError(f"The model in {self.folder} has no tokenizer.json.")
        found += [x for name in _TOKENIZER_SETTINGS for x in self.folder.glob(name)]
        return digest({path.name: file_hash(path) for path in found})

    @functools.cached_property
    def network_hash(self) -> str:
        """Of every tensor and of the config: all that turns tokens into states."""

        def content(path: Path) -> str:
            blob = path.resolve().name  # the Hub's cache names a large file by its SHA-256
            is_hashed = self.revision and re.fullmatch("[0-9a-f]{64}", blob)
            return blob if is_hashed else file_hash(path)

        _ = self.tensors  # which names a file that is missing or damaged
        with concurrent.futures.ThreadPoolExecutor() as pool:
            weights = sorted(pool.map(content, self._weight_files))
        return digest([weights, self._settings("config.json")])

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

    @functools.cached_property
    def _weight_files(self) -> list[Path]:
        if not self._format:
            where = " in the cache, or on the Hub if that can be reached" if self.revision else ""
            raise InputError(f"The model {self.name} has no {' or '.join(_READERS)}{where}.")
        shards = self.read_json(f"{self._format}.index.json").get("weight_map", {}).values()
        names = sorted(set(shards)) or [self._format]
        if self.revision and not all((self.folder / name).is_file() for name in names):
            hub.download(self.name, self.revision, names)
        return [self.folder / name for name in names]

    def _settings(self, name: str) -> dict[str, Any]:
        return {key: x for key, x in self.read_json(name).items() if key not in _PROVENANCE}
