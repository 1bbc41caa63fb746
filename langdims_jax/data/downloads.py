"""Data that is known by name: the built-in sample, and official releases that are cached."""

import shutil
import tarfile
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import filelock

from langdims_jax.data.text import read_lines
from langdims_jax.errors import InputError
from langdims_jax.store.cache import cache_folder
from langdims_jax.store.files import publish_folder

SAMPLE, QUESTIONS = Path(__file__).parent / "sample", Path(__file__).parent / "questions"
CORPORA = ("sample", "flores101", "flores200")
_ALT = "https://www2.nict.go.jp/astrec-att/member/mutiyama/ALT"
COMPANIONS = {"alt": [f"{_ALT}/URL-train.txt"]}  # files that a release keeps outside its archive
RELEASES = {
    "alt": f"{_ALT}/ALT-Parallel-Corpus-20191206.zip",
    "flores101": "https://dl.fbaipublicfiles.com/flores101/dataset/flores101_dataset.tar.gz",
    "flores200": "https://dl.fbaipublicfiles.com/nllb/flores200_dataset.tar.gz",
    "grambank": "https://github.com/grambank/grambank/archive/refs/tags/v1.0.3.tar.gz",
    "wals": "https://github.com/cldf-datasets/wals/archive/refs/tags/v2020.4.tar.gz",
}

# Those that are on public record. GitHub does not keep the bytes of an archive stable.
SHA256 = {
    "alt": "05f7b31b517d4c4e074bb7fb57277758c0e3e15d1ad9cfc5727e9bce79b07bbd",
    "flores101": "49fa80207b09fcc0eca8253ed13303b3a0ae0f16081af862601c73ac76f2cba6",
    "flores200": "b8b0b76783024b85797e5cc75064eb83fc5288b41e9654dabc7be6ae944011f6",
}

# The dimensions paper cites WMT18, which has no French.
_TEST_SET_ALIASES = {"wmt": ("wmt18", "wmt14"), "iwslt2017": ("iwslt17",)}


def locate(given: str, names: Sequence[str] = CORPORA, kind: str = "corpus") -> Path:
    """The path that is meant by a path, or by one of `names`. A path that exists wins."""
    path, name = Path(given).expanduser(), given.casefold()
    if given and path.exists():
        return path
    if name in names:
        return SAMPLE if name == "sample" else _fetch(name)
    raise InputError(f"The {kind} {given!r} is no file or folder, nor one of {list(names)}.")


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
                if name in SHA256 and pooch.file_hash(archive) != SHA256[name]:
                    raise OSError("it is cut short or altered, as its SHA-256 is not the known one")
                if RELEASES[name].endswith(".zip"):
                    shutil.unpack_archive(archive, unpacked, "zip")
                else:
                    shutil.unpack_archive(archive, unpacked, "gztar", filter="data")
                for url in COMPANIONS.get(name, ()):
                    pooch.HTTPDownloader()(url, unpacked / url.rpartition("/")[2], None)
            except (OSError, EOFError, tarfile.TarError) as error:
                raise InputError(
                    f"Could not fetch {RELEASES[name]}: {error}. Try again, or unpack it yourself "
                    "and give that folder."
                ) from error
            publish_folder(unpacked, folder)
    return folder


def is_test_set(name: str) -> bool:
    from sacrebleu.dataset import DATASETS

    return name.casefold() in (*DATASETS, *_TEST_SET_ALIASES)


def fetch_test_set(name: str, source: str, target: str) -> list[tuple[str, str]]:
    """The pairs of one of sacrebleu's test sets; none if it lacks this direction."""
    from sacrebleu.dataset import DATASETS

    direction, names = (
        f"{source}-{target}",
        _TEST_SET_ALIASES.get(name.casefold(), [name.casefold()]),
    )
    for dataset in (DATASETS[each] for each in names):
        if direction in dataset.langpairs:
            try:
                Path(dataset._outdir).parent.mkdir(parents=True, exist_ok=True)
                with filelock.FileLock(f"{dataset._outdir}.lock"):  # ranks may share the folder
                    _fetch_archives(dataset)
                    files = (
                        dataset.get_source_file(direction),
                        dataset.get_reference_files(direction)[0],
                    )
            except (
                OSError,
                EOFError,
                tarfile.TarError,
                SystemExit,
            ) as error:  # as on a bad checksum
                raise InputError(f"sacrebleu could not fetch {dataset.name}: {error}") from error
            sources, references = (read_lines(Path(file)) for file in files)
            if len(sources) != len(references):
                raise InputError(f"{files[0]} or {files[1]} is cut short; delete both.")
            return [pair for pair in zip(sources, references, strict=True) if all(pair)]
    return []


def _fetch_archives(dataset: Any) -> None:
    """sacrebleu keeps an archive that fails its checksum, and would take it as good next time."""
    import pooch

    try:
        dataset.maybe_download()
    except BaseException:
        for url, md5 in zip(dataset.data, dataset.md5 or (), strict=False):
            archive = Path(dataset._rawdir, dataset._get_tarball_filename(url))
            if archive.exists() and pooch.file_hash(archive, "md5") != md5:
                archive.unlink()
        raise
