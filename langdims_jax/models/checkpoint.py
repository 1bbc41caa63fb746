"""A model's files, from the Hugging Face Hub or a folder. Weights are fetched only when needed."""

import functools
import hashlib
import json
import os
from pathlib import Path
from typing import Any

import ml_dtypes
from tqdm import tqdm

from langdims_jax.errors import InputError
from langdims_jax.models.tensors import Tensors, read_pytorch, read_safetensors

_READERS = {"model.safetensors": read_safetensors, "pytorch_model.bin": read_pytorch}
_SMALL_FILES = ["*.json", "*.jinja", "*.model", "merges.txt", "vocab.txt"]
_QUERIES = ("q_proj.weight", "query.weight", "SelfAttention.q.weight")


class Checkpoint:
    def __init__(self, name: str | os.PathLike[str], revision: str | None = None) -> None:
        self.name = os.fspath(name)
        self.folder = Path(name).expanduser()
        self.revision: str | None = None
        if self.folder.is_dir():
            self.name = str(self.folder.resolve())
        else:
            self.folder = _download(self.name, revision, _SMALL_FILES, quiet=True)
            self.revision = self.folder.name
        if not (self.folder / "config.json").is_file():
            raise InputError(f"The model {self.name} has no config.json.")

    def read_json(self, name: str) -> dict[str, Any]:
        """The file's content, or nothing if the model has no such file."""
        path = self.folder / name
        try:
            return json.loads(path.read_bytes()) if path.is_file() else {}
        except ValueError as error:
            raise InputError(f"{path} is not valid JSON: {error}") from error

    @functools.cached_property
    def end_tokens(self) -> frozenset[int]:
        ids = self.read_json("generation_config.json").get("eos_token_id")
        if ids is None:
            ids = self.read_json("config.json").get("eos_token_id")
        return frozenset([ids] if isinstance(ids, int) else ids or ())

    @functools.cached_property
    def tensors(self) -> Tensors:
        """From safetensors files if the model has them, else from PyTorch's."""
        for whole, read in _READERS.items():
            shards = self.read_json(f"{whole}.index.json").get("weight_map", {}).values()
            names = sorted(set(shards)) or [whole]
            if self.revision and not all((self.folder / name).is_file() for name in names):
                _download(self.name, self.revision, names)
            if shards or (self.folder / whole).is_file():
                return read([self.folder / name for name in names])
        raise InputError(f"The model {self.name} has no {' or '.join(_READERS)}.")

    @functools.cached_property
    def fingerprint(self) -> str:
        """Tells models of one shape apart, wherever they are stored and however they are sharded.

        It covers the first and last query projections, which even LoRA fine-tuning changes.
        """
        names = [name for name in self.tensors.shapes if name.endswith(_QUERIES)]
        names.sort(key=lambda name: (len(name), name))
        digest = hashlib.sha256()
        for name in names[:1] + names[-1:]:
            digest.update(self.tensors.read(name)[:64].astype(ml_dtypes.bfloat16).tobytes())
        return digest.hexdigest()[:16]


class _SilentBar(tqdm):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": True})


def _download(name: str, revision: str | None, patterns: list[str], quiet: bool = False) -> Path:
    # Imported here: half a second that a local folder does not need.
    from huggingface_hub import errors, snapshot_download

    try:
        bar = _SilentBar if quiet else None
        return Path(
            snapshot_download(name, revision=revision, allow_patterns=patterns, tqdm_class=bar)
        )
    except errors.GatedRepoError as error:
        raise InputError(
            f"The model {name} is gated. Accept its licence at https://huggingface.co/{name} "
            "and sign in with `hf auth login`."
        ) from error
    except (errors.HFValidationError, errors.HfHubHTTPError, FileNotFoundError) as error:
        reason = str(error).strip().splitlines()[0]
        raise InputError(
            f"The model {name} is neither a folder nor available on the Hugging Face Hub: {reason}"
        ) from error
    except Exception as error:  # a cut connection's class is that of the Hub's HTTP library
        raise InputError(
            f"The download of {name} stopped ({error}). Run the same command again."
        ) from error
