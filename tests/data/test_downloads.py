import http.server
import io
import tarfile
import threading

import pytest

import langdims_jax as ld
from langdims_jax.data import downloads


def release():
    """An archive laid out as the official one is."""
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w:gz") as archive:
        for split in ("dev", "devtest"):
            text = f"Une phrase de {split}.\n".encode()
            member = tarfile.TarInfo(f"./flores200_dataset/{split}/fra_Latn.{split}")
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text))
    return content.getvalue()


@pytest.fixture
def replies(monkeypatch, tmp_path):
    """The (status, body) pairs that a loopback server gives out in turn."""
    queue = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            status, body = queue.pop(0)
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setitem(
            downloads.RELEASES, "flores200", f"http://127.0.0.1:{server.server_port}"
        )
        monkeypatch.setenv("LANGDIMS_CACHE", str(tmp_path))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield queue
        server.shutdown()


def test_flores_is_downloaded_once(replies):
    replies += [(200, release())] * 2
    assert ld.read_corpus("flores200", ["fr"])["fr"] == ["Une phrase de dev."]
    assert ld.read_corpus("FLORES200", ["fr"], split="devtest")["fr"] == ["Une phrase de devtest."]
    assert len(replies) == 1


@pytest.mark.parametrize("failure", [(404, b""), (200, release()[:120])])
def test_a_failed_download_is_not_kept(replies, failure):
    replies += [failure, (200, release())]
    with pytest.raises(ld.InputError, match="Could not fetch"):
        ld.read_corpus("flores200", ["fr"])
    assert ld.read_corpus("flores200", ["fr"])["fr"] == ["Une phrase de dev."]
