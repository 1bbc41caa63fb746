"""gs:// paths, with fsspec's in-memory store standing in for the bucket."""

import json
import re
import shutil
from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import langdims_jax as ld
from langdims_jax.store import buckets, remote
from langdims_jax.store.journal import as_they_come


class Bucket(MemoryFileSystem):
    cachable, root_marker, store, pseudo_dirs = False, "", {}, [""]  # noqa: RUF012

    @classmethod
    def _strip_protocol(cls, path):
        return path.strip("/")

    def info(self, path, **options):
        """A real bucket gives a checksum, so a file that is overwritten has another key."""
        found = super().info(path, **options)
        return found | ({"crc32c": hash(self.cat_file(path))} if found["type"] == "file" else {})


@pytest.fixture
def bucket(monkeypatch):
    Bucket.store.clear()
    monkeypatch.setattr(remote, "_RENEW_SECONDS", 0.2)
    monkeypatch.setattr(fsspec, "filesystem", lambda protocol, **_: Bucket())
    return Bucket()


def test_inputs_and_outputs_can_be_in_a_bucket(bucket, cli, refused, tiny_folder):
    for file in tiny_folder.iterdir():
        bucket.pipe(f"b/model/{file.name}", file.read_bytes())
    bucket.pipe("b/prompts.txt", b"One\nTwo\n")
    command = "generate", "--model=gs://b/model/", "--max_new_tokens=3", "--out=gs://b/run/x.jsonl"
    assert "gs://b/none.txt does not exist" in refused(*command, "--prompts=gs://b/none.txt")
    command += ("--prompts=gs://b/prompts.txt",)
    assert cli(*command) == {"n": 2, "out": "gs://b/run/x.jsonl", "resumed": 0, "cut": 2}
    assert bucket.find("b/run") == ["b/run/x.jsonl", "b/run/x.jsonl.meta.json"]
    assert json.loads(bucket.cat("b/run/x.jsonl.meta.json"))["flags"]["out"] == "gs://b/run/x.jsonl"
    assert cli(*command)["resumed"] == 2
    bucket.pipe("b/prompts.txt", b"One\nSix\n")
    assert "gs://b/run/x.jsonl was made with other settings" in refused(*command)


def test_changes_are_uploaded_as_work_goes_on_and_after_a_failure(bucket):
    with pytest.raises(KeyboardInterrupt), ld.shared_output("gs://b/run") as local:
        Path(local).mkdir()
        (Path(local) / "draft").write_text("1")
        buckets.flush()
        assert bucket.find("b") == ["b/.run.lock", "b/run/draft"]
        with pytest.raises(ld.InputError, match="Another run"), ld.shared_output("gs://b/run"):
            pass
        (Path(local) / "draft").rename(Path(local) / "done")
        raise KeyboardInterrupt
    assert bucket.find("b") == ["b/run/done"] and not Path(local).exists()


def test_work_that_cannot_be_uploaded_is_kept(bucket, monkeypatch):
    with pytest.raises(ld.InputError) as caught, ld.shared_output("gs://b/x") as local:
        Path(local).write_text("precious")
        monkeypatch.setattr(Bucket, "put_file", lambda *_: 1 / 0)
    kept = Path(re.search("kept in (.*)\\.", str(caught.value))[1])
    assert (kept / "x").read_text() == "precious"
    shutil.rmtree(kept.parent)


def test_the_python_api_does_not_take_a_bucket_for_a_folder(tiny):
    with pytest.raises(ld.InputError, match="shared_output"):
        ld.embed_corpus(tiny, "sample", "gs://b/vectors", ["en"])


def test_an_unfinished_file_in_a_bucket_is_not_scored(bucket, cli, refused):
    bucket.pipe({"b/x.jsonl": b'{"output": "Oui"}\n', "b/x.jsonl.partial": b""})
    command = "score", "--generations=gs://b/x.jsonl", "--lang=fr"
    assert "gs://b/x.jsonl is unfinished" in refused(*command)
    bucket.rm("b/x.jsonl.partial")
    assert cli(*command)["n"] == 1


def test_the_lock_of_a_killed_run_is_taken_over(bucket):
    bucket.pipe("b/.x.lock", b"never renewed")
    with ld.shared_output("gs://b/x") as local:
        Path(local).write_text("done")
    assert bucket.find("b") == ["b/x"]


def test_only_new_rows_are_uploaded_and_a_kill_loses_none_that_were(bucket, monkeypatch):
    sent, put, rows = [], Bucket.put_file, [f"{n:01000}" for n in range(500)]
    monkeypatch.setattr(
        Bucket, "put_file", lambda *x: sent.append(Path(x[1]).stat().st_size) or put(*x)
    )
    with ld.shared_output("gs://b/x") as local:
        journal = as_they_come(Path(local))
        for number, row in enumerate(rows, 1):
            journal.add(row)
            if number % 100 == 0:
                buckets.flush()
        assert sent == [100_300] * 5
        at_the_kill = bucket.cat(bucket.find("b/x.more") + ["b/x"])
    assert bucket.find("b") == ["b/x"] and len(bucket.cat("b/x")) == sum(sent[:5])

    for change in (lambda x: x.add("last"), lambda x: x.replace(rows[::-1]), lambda x: None):
        bucket.pipe(at_the_kill)
        with ld.shared_output("gs://b/x") as local:
            assert list((journal := as_they_come(Path(local))).rows(None)) == rows
            change(journal)
            buckets.flush()
            whole = Path(local).read_bytes()
            assert Path(buckets.fetch("gs://b/x")).read_bytes() == whole
        assert bucket.find("b") == ["b/x"] and bucket.cat("b/x") == whole
