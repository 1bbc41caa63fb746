"""Against a stand-in for the Hub on this machine."""

import hashlib
import http.server
import importlib.util
import json
import threading

import httpx2
import huggingface_hub
import pytest

import langdims_jax as ld
from langdims_jax.models.loading import checkpoint, hub
from langdims_jax.models.loading.checkpoint import Checkpoint

COMMIT = "a" * 40


class Hub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        files, name = self.server.files, self.path.partition(f"{COMMIT}/")[2]
        self.server.asked.append(name)
        if self.server.fault == "hangs":
            self.server.released.wait(60)
        listing = [
            {"type": "file", "path": x, "size": len(files[x]), "oid": tag(files[x])} for x in files
        ]
        about = {"id": "a/b", "sha": COMMIT, "siblings": [{"rfilename": x} for x in files]}
        body = files.get(name) or json.dumps(listing if "/tree/" in self.path else about).encode()
        if self.server.fault == "cuts" and self.command == "GET" and name.endswith("safetensors"):
            body = body[: len(body) // 2]
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", tag(files.get(name, b"")))
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *arguments):
        pass


def tag(content):
    return hashlib.sha256(content).hexdigest()


@pytest.fixture
def server(tiny_folder, tmp_path, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files = {path.name: path.read_bytes() for path in tiny_folder.iterdir()}
        server.files["original/params.json"] = b"{}"
        server.fault, server.asked, server.released = None, [], threading.Event()
        threading.Thread(target=server.serve_forever, daemon=True).start()

        def redirect(request):
            request.url = request.url.copy_with(
                scheme="http", host="127.0.0.1", port=server.server_port
            )

        hooks = {"request": [redirect]}
        huggingface_hub.set_client_factory(
            lambda: httpx2.Client(event_hooks=hooks, trust_env=False)
        )
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(hub, "_PATIENCE_IF_CACHED", 0.2)
        yield server
        huggingface_hub.set_client_factory(huggingface_hub.utils._http.default_client_factory)
        server.released.set()
        server.shutdown()


def test_a_model_is_the_same_on_the_hub_and_in_a_folder_and_is_not_hashed_again(
    server, tiny_folder, monkeypatch
):
    expected, hashed, file_hash = Checkpoint(tiny_folder).fingerprint, [], checkpoint.file_hash
    monkeypatch.setattr(checkpoint, "file_hash", lambda x: hashed.append(x.suffix) or file_hash(x))
    assert Checkpoint("a/b").fingerprint == expected and ".safetensors" not in hashed


def test_a_cut_download_is_not_taken_for_the_model(server):
    server.fault = "cuts"
    with pytest.raises(ld.InputError, match="The download of a/b stopped"):
        _ = Checkpoint("a/b").tensors
    server.fault = None
    assert Checkpoint("a/b").tensors.shapes


@pytest.mark.parametrize("fault", ["hangs", "is gone"])
def test_a_cached_model_opens_without_the_hub(server, fault):
    expected, server.fault = Checkpoint("a/b").fingerprint, fault
    if fault == "is gone":
        server.shutdown()
        server.server_close()
    assert Checkpoint("a/b").fingerprint == expected


def test_a_model_that_needs_pytorch_is_refused_before_its_download(server, refused, monkeypatch):
    server.files = {x: content for x, content in server.files.items() if "safetensors" not in x}
    server.files["pytorch_model.bin"] = b"large"
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda x, *y: x != "torch" and find_spec(x, *y)
    )
    for flags in (["--prompt=Hi"], ["--dry_run"]):
        assert "[pytorch]" in refused("generate", "--model=a/b", *flags)
    assert "pytorch_model.bin" not in server.asked
