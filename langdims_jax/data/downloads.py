"""Corpora that are known by name: the built-in sample, and official releases that are cached."""

import shutil
import tarfile
import tempfile
from pathlib import Path

import filelock

from langdims_jax.errors import InputError
from langdims_jax.storage import cache_folder

SAMPLE = Path(__file__).parent / "sample"
RELEASES = {"flores200": "https://dl.fbaipublicfiles.com/nllb/flores200_dataset.tar.gz"}


def locate(corpus: str) -> Path:
    """The path that `corpus` means. A path that exists wins over a name."""
    path, name = Path(corpus).expanduser(), corpus.casefold()
    if corpus and path.exists():
        return path
    if name == "sample":
        return SAMPLE
    if name in RELEASES:
        return _fetch(name)
    raise InputError(
        f"The corpus {corpus!r} is no file or folder, nor one of {['sample', *RELEASES]}."
    )


def _fetch(name: str) -> Path:
    """Unpacks into a scratch folder and renames it, so a cut download is never taken as whole."""
    import pooch

    folder = cache_folder("corpora") / name
    with (
        filelock.FileLock(f"{folder}.lock"),
        tempfile.TemporaryDirectory(dir=folder.parent) as work,
    ):
        if not folder.exists():
            archive, unpacked = Path(work, "archive"), Path(work, "unpacked")
            try:
                pooch.HTTPDownloader(progressbar=True)(RELEASES[name], archive, None)
                shutil.unpack_archive(archive, unpacked, "gztar", filter="data")
            except (OSError, EOFError, tarfile.TarError) as error:
                raise InputError(
                    f"Could not fetch {RELEASES[name]}: {error}. Try again, or unpack it yourself "
                    "and give the folder as the corpus."
                ) from error
            unpacked.rename(folder)
    return folder
