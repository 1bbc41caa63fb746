"""A model's files on the Hugging Face Hub. What is cached opens whether or not the Hub answers."""

import contextlib
import fnmatch
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import huggingface_hub  # it loads each name on first use
from tqdm import tqdm

from langdims_jax.errors import InputError

_SMALL_FILES = ("*.json", "*.jinja", "*.model", "merges.txt", "vocab.txt")
_PATIENCE, _PATIENCE_IF_CACHED = 60, 5  # seconds


def open_snapshot(name: str, revision: str | None) -> tuple[Path, list[str] | None]:
    """A folder with all but the weights, and the repository's files if the Hub has listed them."""
    with _explained(name):
        configs = (
            huggingface_hub.try_to_load_from_cache(name, file, revision=revision)
            for file in ("config.json", "adapter_config.json")
        )
        cached = next((Path(each).parent for each in configs if isinstance(each, str)), None)
        try:
            patience = _PATIENCE_IF_CACHED if cached else _PATIENCE
            info = huggingface_hub.model_info(name, revision=revision, timeout=patience)
        except Exception:
            if cached:
                return cached, None
            raise
    files = [each.rfilename for each in info.siblings or () if "/" not in each.rfilename]
    small = [x for x in files if any(fnmatch.fnmatch(x, pattern) for pattern in _SMALL_FILES)]
    if cached and cached.name == info.sha and all((cached / x).exists() for x in small):
        return cached, files
    return download(name, revision, small, quiet=True), files


def download(name: str, revision: str | None, files: Sequence[str], quiet: bool = False) -> Path:
    with _explained(name):
        bar = _SilentBar if quiet else None
        return Path(
            huggingface_hub.snapshot_download(
                name, revision=revision, allow_patterns=list(files), tqdm_class=bar
            )
        )


class _SilentBar(tqdm):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": True})


@contextlib.contextmanager
def _explained(name: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError as error:
        raise InputError(
            f"The model {name} is gated. Accept its licence at https://huggingface.co/{name} "
            "and sign in with `hf auth login`."
        ) from error
    except (
        errors.HFValidationError,
        errors.HfHubHTTPError,
        errors.OfflineModeIsEnabled,
        FileNotFoundError,
    ) as error:
        reason = str(error).strip().splitlines()[0]
        raise InputError(
            f"The model {name} is neither a folder nor available on the Hugging Face Hub: {reason}"
        ) from error
    except Exception as error:  # a cut connection's class is that of the Hub's HTTP library
        raise InputError(
            f"The download of {name} stopped ({error}). Check the name and the connection, and "
            "run the same command again."
        ) from error
