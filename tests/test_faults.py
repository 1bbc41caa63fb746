"""A full disk, a second run, a cut download and cut files: nothing is lost or misread."""

import contextlib
import hashlib
import http.server
import json
import resource
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from langdims_jax.store.lock import locked
from tests.scale.jobs import assert_agree

LOCKS = {
    "find": "",
    "generate": "",
    "sweep": "sweep.json",
    "embed": "vectors",
    "typology": "study.json",
    "finetune": "metrics.json.meta.json",
}


@contextlib.contextmanager
def room_for(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("name", LOCKS)
def test_a_second_run_and_a_full_disk_change_no_result(name, jobs, cli, refused, tmp_path):
    whole, cut = tmp_path / "whole", tmp_path / "cut"
    cli(*jobs.commands(whole, "1x1")[name])
    command = jobs.commands(cut, "1x1")[name]
    with locked(cut / name / LOCKS[name]):
        assert "Another run is writing" in refused(*command)
    largest = max(path.stat().st_size for path in whole.rglob("*") if path.is_file())
    with room_for(largest * 3 // 4):
        assert "The disk is full" in refused(*command)
    cli(*command)
    assert_agree(name, whole, cut)


def test_cut_files_are_refused_with_advice(jobs, cli, refused, tmp_path):
    def halve(path):
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])

    commands = jobs.commands(tmp_path, "1x1")
    halve(Path(shutil.copy(jobs.inputs / "control", tmp_path)))
    assert "run find again" in refused(*commands["generate"], f"--control={tmp_path}/control")

    cli(*commands["finetune"])
    shutil.rmtree(tmp_path / "finetune" / "model")
    halve(next(tmp_path.glob("finetune/checkpoints/*/state/ocdbt.process_0/d/*")))
    assert "delete that folder to train" in refused(*commands["finetune"])
    halve(tmp_path / "finetune" / "metrics.json.meta.json")
    assert "meta.json is damaged" in refused(*commands["finetune"])


def test_a_killed_embeds_draft_is_removed(jobs, cli, tmp_path):
    (draft := tmp_path / "embed" / f".eng.npy.{'0' * 32}").parent.mkdir()
    draft.write_bytes(b"half")
    cli(*jobs.commands(tmp_path, "1x1")["embed"])
    assert not draft.exists()


def test_a_cut_model_download_is_not_taken_for_the_model(tiny_folder, tmp_path, monkeypatch):
    files, commit, is_cut = {x.name: x.read_bytes() for x in tiny_folder.iterdir()}, "a" * 40, True

    def tag(name):
        return hashlib.sha1(name.encode()).hexdigest()

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            name = self.path.rpartition("/")[2]
            listing = [
                {"type": "file", "path": x, "size": len(files[x]), "oid": tag(x)} for x in files
            ]
            about = {"id": "a/b", "sha": commit, "siblings": [{"rfilename": x} for x in files]}
            body = (
                files.get(name) or json.dumps(listing if "/tree/" in self.path else about).encode()
            )
            self.send_response(200)
            self.send_header("Content-Length", str(len(body) // 2 if self.cuts() else len(body)))
            self.send_header("ETag", tag(name))
            self.send_header("X-Repo-Commit", commit)
            self.end_headers()
            return body

        def do_GET(self):
            body = self.do_HEAD()
            self.wfile.write(body[: len(body) // 2] if self.cuts() else body)

        def cuts(self):
            return is_cut and self.command == "GET" and self.path.endswith(".safetensors")

    def load():
        code = "import langdims_jax as ld; ld.LanguageModel('a/b').checkpoint.fingerprint"
        return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        assert "InputError: The download of a/b stopped" in load().stderr
        is_cut = False
        assert (second := load()).returncode == 0, second.stderr
        server.shutdown()
