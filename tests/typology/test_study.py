import csv
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import langdims_jax as ld
from langdims_jax.runtime.states import embedding
from langdims_jax.typology import batched
from langdims_jax.typology.folder import StudyFolder
from langdims_jax.typology.projection import language_tree, tsne_by_value
from tests.encoders import make_encoder
from tests.helpers import code_blocks
from tests.oracles import exact_correlations


def table(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def command(bert, corpus, wals, tmp_path):
    inputs = f"--model={bert}", f"--corpus={corpus}", f"--wals={wals}", f"--out={tmp_path / 'out'}"
    return ["typology", *inputs, "--dtype=float32", "--tsne_features="]


@pytest.fixture
def study(bert, corpus, wals, tmp_path):
    model = ld.load_encoder(bert, dtype="float32")
    return lambda out="out", langs=None, corpus=corpus, **choices: ld.study_typology(
        model, corpus, wals, tmp_path / out, langs, ld.Analysis(**choices)
    )


def test_the_command_scores_features_as_float64_does(cli, command, tmp_path):
    other = make_encoder(tmp_path / "other", seed=1, num_hidden_layers=3)
    options = "--layers=0:2:2", "--within_families", "--tsne_features=81a,1A", "--tsne_layers=2"
    result, out = cli(*command, *options, f"--other_model={other}"), tmp_path / "out"
    left_out = {row["name"]: row["reason"] for row in table(out / "left_out.csv")}
    assert "WALS has no values" in left_out["kea"]
    assert "cannot read amh" in left_out["amh"]
    assert len(result["languages"]) == len(table(out / "languages.csv")) == 8

    rows = table(out / "features.csv")
    assert len(rows) == len(table(out / "groups.csv")) == 8
    for row in (row for row in rows if row["feature"] == "81A"):
        folder = out / ("other_embeddings" if row["model"] == "other" else "embeddings")
        means = [
            np.mean([np.load(folder / f"{lang}.npy")[int(row["layer"])] for lang in group], 0)
            for group in (("hin", "tur", "jpn"), ("eng", "fra", "fin", "nob"))
        ]
        assert float(row["svcca"]) == pytest.approx(exact_correlations(*means)[0].mean(), abs=1e-4)
        assert float(row["difference"]) == pytest.approx(
            float(row["svcca"]) - float(row["shuffled"])
        )
        assert 1 / 35 <= float(row["p"]) <= float(row["p_corrected"])
        assert (row["family_p"], row["family_movable"], row["movable"]) == ("", "4", "7")
    similarity = next(row for row in table(out / "similarity.csv") if row["lang"] == "fin")
    vectors = (np.load(out / "embeddings" / f"{lang}.npy")[2] for lang in ("fin", "tur"))
    assert float(similarity["tur"]) == pytest.approx(
        exact_correlations(*vectors)[0].mean(), abs=1e-4
    )

    page = (out / "report.html").read_text("utf-8")
    headings = [
        "after the confounds",
        "Real minus shuffled",
        "By layer",
        "The two models",
        "Language by",
        "t-SNE by layer",
    ]
    assert sorted(headings, key=page.index) == headings
    assert "t-SNE of 81A" in page and "values of 1A to draw" in page
    assert "Order &lt;b&gt;" in page and "<b>" not in page
    assert rows[1]["name"] == "'=Tea"


def test_vectors_from_embed_are_reused(cli, command, bert, corpus, tmp_path, monkeypatch):
    model, stored = ld.load_encoder(bert, dtype="float32"), tmp_path / "vectors"
    ld.embed_corpus(model, corpus, stored, ["English", "fr", "hi", "tr"])
    monkeypatch.setattr(embedding, "launch", None)
    options = "--langs=eng,fra,hin,tur", "--draws=0"
    first = cli(*command, *options, f"--embeddings={stored}")
    assert cli(*command, *options, f"--out={stored}")["groups"] == first["groups"]
    assert "Nothing was shuffled" in (stored / "report.html").read_text("utf-8")


def test_a_study_resumes_and_grows_but_is_not_overwritten(study, tmp_path, monkeypatch):
    fresh = study("fresh", layers=[1, 2], draws=8)
    study(langs=[each.name for each in fresh.design.languages][::-1], layers=[2], draws=5)
    with (tmp_path / "out" / "scores.jsonl").open("a") as file:
        file.write('{"model": 0, "lay')
    grown = study(layers=[1, 2], draws=8)
    for found, expected in zip(grown.features, fresh.features, strict=True):
        assert found == pytest.approx(expected, abs=1e-3)
    monkeypatch.setattr(batched, "_bases", None)
    assert study(layers=[1, 2], draws=8).features == grown.features
    with pytest.raises(ld.InputError, match=r"larger study \(draws=8\)"):
        study(layers=[1, 2], draws=5)
    with pytest.raises(ld.InputError, match=r"larger study \(within=\['family\+script'\]"):
        study(layers=[1, 2], draws=8, within="script")
    with pytest.raises(ld.InputError, match=r"other settings \(seed\)"):
        study(layers=[1, 2], draws=8, seed=1)


def test_all_layers_are_scored_unless_that_is_slow(study, monkeypatch):
    assert study("quick", draws=5).models[0].layers == [0, 1, 2]
    monkeypatch.setattr("langdims_jax.typology.study._PATIENCE", 0)
    slow = study("slow", draws=5)
    assert slow.models[0].layers == [2]
    assert {row["layer"] for row in slow.predictions} == {0, 1, 2}


def test_too_few_sentences_are_refused_and_leave_the_folder_free(study):
    with pytest.raises(ld.InputError, match=r"The mean of .* above 0.8 × its 12 samples"):
        study(sentences=12)
    assert study(sentences=12, variance=0.5).features


def test_bad_input_is_refused_before_any_work(refused, command, corpus, tmp_path):
    short = shutil.copytree(corpus, tmp_path / "short")
    (short / "fin.txt").write_text("one\ntwo")
    assert "fin.txt has 2 lines" in refused(*command, f"--corpus={short}")
    assert "from 0 to 2" in refused(*command, "--layers=3")
    assert "t-SNE layer" in refused(*command, "--tsne_layers=3")
    assert "has no Zulu" in refused(*command, "--langs=en,zu")
    assert "takes family, genus" in refused(*command, "--within=tribe")
    assert "share their area" in refused(*command, "--within=Macro-Area")
    assert "NAME=VALUE" in refused(*command, "--match=ger")
    assert "no values.csv" in refused(*command, f"--wals={corpus}")
    assert not list(tmp_path.rglob("*.npy"))


def test_damaged_vectors_are_refused(study, tmp_path):
    study(draws=0)
    path = tmp_path / "out" / "embeddings" / "fin.npy"
    np.save(path, np.load(path) * np.nan)
    with pytest.raises(ld.InputError, match="fin has NaN"):
        study(draws=5)
    path.write_bytes(path.read_bytes()[:999])
    with pytest.raises(ld.InputError, match=r"fin.npy is missing, damaged"):
        study(draws=5)


def test_the_first_format_of_a_study_opens(tmp_path):
    folder = shutil.copytree(Path(__file__).with_name("study-v1"), tmp_path / "study")
    scores = StudyFolder(folder).scores(0, 2)
    expected = float(table(folder / "features.csv")[0]["svcca"])
    assert scores[(0, 1), (2, 3)].score == expected


def test_the_tree_and_the_map_follow_the_data():
    similarity = np.array([[1, 0.2, 0.9], [0.2, 1, 0.4], [0.9, 0.4, 1]])
    assert language_tree(similarity)[:, 2] == pytest.approx([0.1, 0.7])
    vectors = (
        np.random.default_rng(0).normal(size=(4, 1, 30, 8))
        + 9 * np.eye(2).repeat(2, 0).repeat(4, 1)[:, None, None]
    )
    first, second = tsne_by_value(vectors, [(0, 1), (2, 3)], 0, 0)
    assert np.linalg.norm(first.mean(0) - second.mean(0)) > 4 * first.std(0).max()


def test_the_manuals_example_runs(bert, corpus, wals, tmp_path, monkeypatch):
    code = code_blocks("docs/typology.md", "python")
    for name, path in {"google-bert/.*?": bert, "flores101": corpus, "wals": wals}.items():
        code = re.sub(f'"{name}"', repr(str(path)), code)
    monkeypatch.chdir(tmp_path)
    exec(code, names := {})
    assert len(names["last"]) == 6
    assert "t-SNE of 138A" in Path("study/report.html").read_text("utf-8")
