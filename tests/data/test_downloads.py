import hashlib
import http.server
import io
import tarfile
import threading
import zipfile

import pytest

import langdims_jax as ld
from langdims_jax.data import downloads
from langdims_jax.finetune.data.pairs import read_pairs
from langdims_jax.typology.vectors.texts import read_texts


def archive(files):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w:gz") as tar:
        for name, text in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(text)
            tar.addfile(member, io.BytesIO(text.encode()))
    return content.getvalue()


def release(root="./flores200_dataset", lang="fra_Latn"):
    """Laid out as the official archives are."""
    return archive({f"{root}/{x}/{lang}.{x}": f"Une phrase de {x}.\n" for x in ("dev", "devtest")})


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

    def local(url):
        return f"http://127.0.0.1:{server.server_port}/{url.rpartition('/')[2]}"

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        for name in downloads.RELEASES:
            monkeypatch.setitem(downloads.RELEASES, name, local(downloads.RELEASES[name]))
        monkeypatch.setitem(
            downloads.COMPANIONS, "alt", list(map(local, downloads.COMPANIONS["alt"]))
        )
        monkeypatch.setattr(downloads, "SHA256", {})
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


def test_flores_101_and_wals_are_downloaded_by_name(replies):
    tables = {
        "languages": "ID,Name\nfre,French",
        "parameters": "ID,Name\n81A,Order",
        "values": "Language_ID,Parameter_ID,Value\nfre,81A,2",
    }
    wals = archive({f"wals-2020.4/cldf/{name}.csv": text for name, text in tables.items()})
    replies += [(200, release("flores101_dataset", "fra")), (200, wals)]
    [text] = read_texts("flores101", None)
    assert (text.name, text.sentences) == ("fra", ["Une phrase de devtest."])
    assert ld.read_wals("wals").values == {"fre": {"81A": "2"}}


def test_alt_is_downloaded_with_its_list_of_training_articles(replies):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as file:
        for lang in ("ja", "en"):
            file.writestr(
                f"ALT-Parallel-Corpus/data_{lang}.txt", f"SNT.7.1\t{lang}\nSNT.8.1\tdev\n"
            )
    replies += [(200, content.getvalue()), (200, b"URL.7\thttp://example.org\n")]
    assert read_pairs("alt", ["ja", "en"])[0] == [("ja", "en")]


def test_an_altered_download_is_refused(replies):
    good = release()
    downloads.SHA256["flores200"] = hashlib.sha256(good).hexdigest()
    replies += [(200, release(lang="fra")), (200, good)]
    with pytest.raises(ld.InputError, match="SHA-256"):
        ld.read_corpus("flores200", ["fr"])
    assert ld.read_corpus("flores200", ["fr"])["fr"] == ["Une phrase de dev."]
