import os
import subprocess
import sys
from pathlib import Path

import pytest

from langdims_jax import InputError
from langdims_jax.store import cache, files, identity
from langdims_jax.store.record import claim


@pytest.fixture
def events(monkeypatch):
    """The files that are flushed to the disk, and the renames, in their order."""
    seen, fsync, replace = [], os.fsync, os.replace
    monkeypatch.setattr(os, "fsync", lambda fd: seen.append(os.fstat(fd).st_ino) or fsync(fd))
    for name in ("replace", "rename"):
        monkeypatch.setattr(os, name, lambda *paths: seen.append("rename") or replace(*paths))
    return seen


def test_a_file_is_on_the_disk_before_it_takes_the_old_ones_place(tmp_path, events):
    files.write_atomically(tmp_path / "x", b"new")
    assert events == [(tmp_path / "x").stat().st_ino, "rename", tmp_path.stat().st_ino]


def test_a_folder_is_on_the_disk_before_it_gets_its_name(tmp_path, events):
    (tmp_path / "draft").mkdir()
    (tmp_path / "draft/x").write_text("x")
    files.publish_folder(tmp_path / "draft", tmp_path / "done")
    inodes = [(tmp_path / name).stat().st_ino for name in ("done/x", "done", ".")]
    assert events == [*inodes[:2], "rename", inodes[2]]


def test_a_run_with_another_cache_or_another_path_meets_the_lock(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path)
    code = (
        "import sys, pathlib; from langdims_jax.store.lock import locked\n"
        "with locked(pathlib.Path(sys.argv[1])): pass"
    )
    with claim(tmp_path / "out", identity.Identity({})):
        second = subprocess.run(
            [sys.executable, "-c", code, tmp_path / "link/out"],
            env=os.environ | {"LANGDIMS_CACHE": str(tmp_path / "other")},
            capture_output=True,
            text=True,
        )
    assert "Another run is writing" in second.stderr


def test_a_run_that_fails_before_any_result_leaves_nothing(tmp_path):
    with pytest.raises(InputError), claim(tmp_path / "a/b/out", identity.Identity({})):
        raise InputError("refused")
    assert not list(tmp_path.iterdir())


def test_a_large_file_is_hashed_once_and_again_after_any_edit(tmp_path, monkeypatch):
    monkeypatch.setattr(identity, "_QUICK_TO_HASH", 0)
    (path := tmp_path / "weights").write_bytes(b"one")
    first, times = identity.file_hash(path), path.stat()
    with monkeypatch.context() as patch:
        patch.delattr(identity.hashlib, "file_digest")
        assert identity.file_hash(path) == first
    while path.stat().st_ctime_ns == times.st_ctime_ns:  # until the clock has ticked
        path.write_bytes(b"two")
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert identity.file_hash(path) != first


def test_a_cache_that_cannot_be_written_stops_nothing(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("LANGDIMS_CACHE", str(tmp_path / "file/cache"))
    assert cache.remembered("kind", "key", lambda: 1) == cache.remembered("kind", "key", None) == 1
    monkeypatch.setenv("LANGDIMS_CACHE", str(tmp_path))
    monkeypatch.setattr(os, "access", lambda path, mode: False)  # root may write anywhere
    assert tmp_path not in cache.cache_folder("kind").parents


@pytest.mark.parametrize("content", [b"", b'{"cut', b"\0\0\0"])
def test_a_damaged_entry_is_made_again(content):
    Path(cache.cache_folder("kind"), "key.json").write_bytes(content)
    assert cache.remembered("kind", "key", lambda: [1]) == [1]
