import json
import shutil

import numpy as np
import pytest

import langdims_jax as ld
from langdims_jax.runtime.states import embedding
from tests.encoders import make_encoder
from tests.helpers import ENGLISH


@pytest.fixture(scope="module")
def model(bert):
    return ld.load_encoder(bert, dtype="float32")


def test_files_are_named_as_asked_and_resume(cli, refused, bert, corpus, model, tmp_path):
    command = [
        "embed",
        f"--model={bert}",
        "--dtype=float32",
        f"--corpus={corpus}",
        f"--out={tmp_path}",
    ]
    assert cli(*command, "--langs=French")["shapes"] == {"French": [3, 60, 32]}
    stamp = (tmp_path / "French.npy").stat().st_mtime_ns
    cli(*command, "--langs=French,de")
    assert (tmp_path / "French.npy").stat().st_mtime_ns == stamp
    expected = ld.embed(model, ld.read_corpus(corpus, ["de"])["de"])
    assert abs(np.load(tmp_path / "de.npy") - expected).max() < 1e-5
    record = json.loads((tmp_path / "de.npy.meta.json").read_text())
    assert {"version", "model", "flags", "versions"} <= record.keys()

    other = make_encoder(tmp_path / "other", seed=1)
    assert "(model)" in refused(*command, "--langs=de", f"--model={other}")
    assert "(sentences)" in refused(*command, "--langs=de", "--sentences=9")
    assert "cannot read amh" in refused(*command, "--langs=fi,amh")
    assert "name one language" in refused(*command, "--langs=fi,fin")
    assert not (tmp_path / "fi.npy").exists()


def test_a_run_that_dies_keeps_whole_languages_only(model, corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(embedding, "BATCH", 25)
    add_up, calls = embedding._sum, iter(range(4))
    with monkeypatch.context() as patch, pytest.raises(RuntimeError):
        patch.setattr(embedding, "_sum", lambda *x: (next(calls), add_up(*x))[1])
        ld.embed_corpus(model, corpus, tmp_path, ["en", "fr"])
    assert len(list(tmp_path.glob("*.npy"))) == 1
    paths = ld.embed_corpus(model, corpus, tmp_path, ["en", "fr"])
    for lang, path in paths.items():
        expected = ld.embed(model, ld.read_corpus(corpus, [lang])[lang])
        assert abs(np.load(path) - expected).max() < 1e-5


def test_a_blank_line_shifts_no_alignment_and_a_long_one_is_named(model, tmp_path):
    (tmp_path / "en.txt").write_text("one\n\nthree\n")
    (tmp_path / "fr.txt").write_text("un\ndeux\ntrois\n")
    paths = ld.embed_corpus(model, tmp_path, tmp_path / "out")
    assert abs(np.load(paths["fr"]) - ld.embed(model, ["un", "trois"])).max() < 1e-5
    assert json.loads((tmp_path / "out/fr.npy.meta.json").read_text())["skipped_lines"] == [2]
    (tmp_path / "de.txt").write_text("eins\n\n" + "a " * 300)
    with pytest.raises(ld.InputError, match=r"de.txt, line 3.* too long"):
        ld.embed_corpus(model, tmp_path, tmp_path / "out")


def test_a_table_gives_its_languages_but_not_its_ids(model, tmp_path):
    (tmp_path / "corpus.csv").write_text(
        "My corpus\nid,English,FR,note\n1,one,un,x\n2,two,deux,y\n"
    )
    assert list(ld.embed_corpus(model, tmp_path / "corpus.csv", tmp_path)) == ["English", "FR"]


def test_a_file_of_the_users_is_not_overwritten(model, corpus, tmp_path):
    shutil.copy(corpus / "eng.txt", tmp_path / "en.npy")
    with pytest.raises(ld.InputError, match="exists already"):
        ld.embed_corpus(model, corpus, tmp_path, ["en"])


@pytest.mark.parametrize("blanks", [1, 20])
def test_separate_runs_stay_aligned_across_blank_lines(cli, model, tmp_path, blanks):
    for lang, first in (("en", 3), ("fr", 50)):
        lines = ENGLISH[:first] + [""] * blanks + ENGLISH[first + blanks :]
        (tmp_path / f"{lang}.txt").write_text("\n".join(lines))
    paths = [ld.embed_corpus(model, tmp_path, tmp_path / "out", [x])[x] for x in ("en", "fr")]
    assert cli("svcca", *map(str, paths), "--layer=2")["mean"] == pytest.approx(1, abs=1e-4)
    if blanks == 1:
        np.testing.assert_array_equal(*map(np.load, paths))


def test_a_decoder_without_bos_leaves_its_attention_sink_out(tiny, tiny_folder, tmp_path):
    path = shutil.copytree(tiny_folder, tmp_path / "model") / "tokenizer.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()) | {"post_processor": None}))
    model = ld.load_model(path.parent, dtype="float32", mesh=1)
    states = ld.hidden_states(model, ENGLISH[0])
    stored = ld.embed_corpus(model, "sample", tmp_path, ["en"], sentences=1)["en"]
    for found in (ld.embed(model, ENGLISH[:1]), np.load(stored)):
        np.testing.assert_allclose(found[:, 0], states[:, 1:].mean(1), atol=1e-4)
    pooled = ld.embed(model, ENGLISH[:1], pooling=ld.Pooling(skip_first_token=False))
    np.testing.assert_allclose(pooled[:, 0], states.mean(1), atol=1e-4)
