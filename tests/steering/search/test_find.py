import dataclasses
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch

import langdims_jax as ld
from langdims_jax.data.corpus import Corpus
from langdims_jax.data.examples import Example
from langdims_jax.steering.measure import measurements
from langdims_jax.steering.measure.draws import SentenceDraws
from langdims_jax.steering.measure.means import measure
from langdims_jax.steering.search.candidates import Candidates
from langdims_jax.steering.search.find import ControlSearch
from langdims_jax.steering.search.grid import Cell
from langdims_jax.store.journal import Journal
from tests.helpers import ENGLISH, FRENCH, Oracle, make_checkpoint, relative_error, script_outputs

CORPUS = {"en": ENGLISH[:30], "fr": FRENCH[:30]}
FIXED = ld.Recipe(layer=2, alpha=0.5)


def oracle_means(oracle, sentences):
    tokens = oracle.tokenizer(sentences).input_ids
    return np.mean([oracle.states(each)[:, 1:].mean(1) for each in tokens], axis=0)


def test_streamed_means_match_float64_over_unpadded_sentences(tiny, oracle):
    sentences = [*FRENCH[:40], " ".join(FRENCH[:20]), "Oui", *FRENCH[40:]]
    stats, expected = measure(tiny, tiny.encode(sentences)), oracle_means(oracle, sentences)
    assert max(map(relative_error, [*stats.means, stats.final], expected, strict=True)) < 1e-4


def test_means_are_float32_under_a_bfloat16_model(tiny_folder):
    model = ld.load_model(tiny_folder, dtype="bfloat16")
    once, often = (measure(model, model.encode(FRENCH[:1] * n)).means[0] for n in (1, 400))
    assert often.dtype == np.float32 and relative_error(often, once) < 1e-5


@pytest.mark.parametrize("family", ["llama", "cohere"])
@pytest.mark.parametrize("setting", ["parallel", "monolingual"])
def test_dimensions_and_values_follow_the_paper(tmp_path, family, setting):
    oracle = Oracle(make_checkpoint(tmp_path, family))
    french, english = oracle_means(oracle, CORPUS["fr"]), oracle_means(oracle, CORPUS["en"])
    baseline = english[-1] if setting == "parallel" else french[5 * 4 // 8]
    top = np.argsort(-abs(french[-1] - baseline))[: 64 // 10]
    corpus = CORPUS if setting == "parallel" else {"French": CORPUS["fr"]}
    control = ld.find_control(ld.load_model(tmp_path, dtype="float32"), corpus, "fr", FIXED)
    assert control.record["settings"]["setting"] == setting
    np.testing.assert_array_equal(control["fr"].indices, top)
    np.testing.assert_allclose(control["fr"].values, french[-1, top], rtol=1e-3)


def test_a_planted_massive_dimension_is_barred(tiny, tiny_folder, tmp_path):
    best = int(ld.find_control(tiny, CORPUS, "fr", FIXED)["fr"].indices[0])
    oracle = Oracle(tiny_folder)
    with torch.no_grad():
        oracle.model.model.embed_tokens.weight[1, best] = 5000
    oracle.model.save_pretrained(tmp_path)
    oracle.tokenizer.save_pretrained(tmp_path)
    model = ld.load_model(tmp_path, dtype="float32")
    found = ld.find_control(model, CORPUS, "fr", dataclasses.replace(FIXED, k=63))["fr"]
    assert found.barred == [best] and best not in found.indices
    with pytest.raises(ld.InputError, match="only 63 dimensions are left"):
        ld.find_control(model, CORPUS, "fr", dataclasses.replace(FIXED, k=64))


@pytest.mark.parametrize("size", [4, 50, 60, 100])
def test_tuning_sentences_are_never_measured(tiny, size):
    corpus = {"en": ENGLISH[:size] * 2, "fr": FRENCH[:size] * 2}
    sentences = SentenceDraws(tiny, Corpus(corpus), "en", aligned=True, measured=50, held=32)
    drawn = *sentences.pairs("fr", 0, 500), *(sentences.alone(lang, 0, 500) for lang in corpus)
    measured = {tiny.tokenizer.decode(tokens) for sample in drawn for tokens in sample}
    sources, references, *_ = zip(*sentences.held_out("fr", 0), strict=True)
    assert references and not measured & {*sources, *references}
    assert tuple(FRENCH[ENGLISH.index(source)] for source in sources) == references


@pytest.fixture
def scripted_tuning(tiny, monkeypatch):
    """Tunes with the model replaced by one script for each layer, from reference to output."""

    def tune(scripts):
        cells = [
            Cell("paper", "parallel", "fr", n, 1.0, 6, None, 5, 0) for n in range(len(scripts))
        ]
        held = list(map(Example, ENGLISH[:20], FRENCH[:20], strict=True))
        script_outputs(monkeypatch, lambda x: scripts[x.cell.layer](x.example.reference))
        monkeypatch.setattr(Candidates, "cells", lambda *_: cells)
        monkeypatch.setattr(ControlSearch, "held_out", lambda *_: held)
        return ld.find_control(tiny, CORPUS, "fr", ld.Recipe("paper"))["fr"].tuning

    return tune


def test_loops_single_words_and_copies_cannot_win(scripted_tuning):
    scripts = [
        lambda reference: "Français",
        lambda reference: " ".join([reference] * 4),
        lambda reference: "pr les " * 12,
        lambda reference: ENGLISH[FRENCH.index(reference)],
        lambda reference: "Je crois que " + reference[: len(reference) // 2],
    ]
    result = scripted_tuning(scripts)
    assert (result["layer"], result["works"], result["sentences"]) == (4, True, 20)
    assert [trial["quality"] for trial in result["trials"][:4]] == [0, 0, 0, 0]


def test_fluent_text_that_ignores_the_source_does_not_work(scripted_tuning):
    result = scripted_tuning([lambda reference: FRENCH[50]])
    assert result["usable"] == 100 and not result["works"]


@pytest.mark.parametrize(("langs", "references"), [(["en", "fr"], "corpus"), (["fr"], "model")])
def test_it_says_so_when_no_setting_works(tiny, caplog, langs, references):
    corpus = {lang: CORPUS[lang] for lang in langs}
    found = ld.find_control(tiny, corpus, "fr", ld.Recipe("paper", alpha=50, tuning_sentences=7))[
        "fr"
    ]
    assert found.works is False and found.tuning["references"] == references
    assert "No setting works for French" in caplog.text


@pytest.mark.parametrize("given", [{"layer": 1}, {"alpha": 0.25}])
def test_what_is_given_is_not_tuned(tiny, given):
    found = ld.find_control(tiny, CORPUS, "fr", ld.Recipe("paper", tuning_sentences=1, **given))[
        "fr"
    ]
    trials = found.tuning["trials"]
    assert len(trials) > 1 and all(given.items() <= trial.items() for trial in trials)


def test_a_control_survives_its_file(control, tmp_path):
    control.save(tmp_path / "control.safetensors")
    loaded = ld.load_control(tmp_path / "control.safetensors")
    assert loaded.digest() == control.digest()
    assert (loaded.model, loaded.record) == (control.model, control.record)
    assert (loaded.site, loaded.positions) == ("residual", "both")


def test_files_that_are_no_control_are_refused(control, tmp_path):
    path = tmp_path / "control.safetensors"
    control.save(path)
    path.write_bytes(path.read_bytes()[:-4])
    with pytest.raises(ld.InputError, match="not a readable control"):
        ld.load_control(path)
    safetensors.numpy.save_file({"x": np.zeros(1)}, path)
    with pytest.raises(ld.InputError, match="not a langdims control"):
        ld.load_control(path)
    safetensors.numpy.save_file({}, path, {"format": "langdims-control", "version": "99"})
    with pytest.raises(ld.InputError, match="newer langdims"):
        ld.load_control(path)


def test_a_control_fits_only_its_own_model(control, tmp_path):
    wider = ld.LanguageModel(make_checkpoint(tmp_path / "wider", hidden_size=128))
    with pytest.raises(ld.InputError, match="width is 128, not 64"):
        control.require_fit(wider, other_weights=True)
    retrained = ld.LanguageModel(make_checkpoint(tmp_path / "retrained", seed=1))
    with pytest.raises(ld.InputError, match="weights differ"):
        ld.generate(retrained, "Hello", control, "fr")
    control.require_fit(retrained, other_weights=True)
    control.require_fit(ld.LanguageModel(make_checkpoint(tmp_path / "copy")))


def test_a_version_1_control_opens():
    control = ld.load_control(Path(__file__).parent / "control-v1.safetensors")
    french = control["fr"]
    assert (french.indices.tolist(), french.values.tolist()) == ([5, 1], [2.0, -0.5])
    assert (french.layer, french.alpha, french.barred, french.works) == (2, 0.4, [7], True)
    assert (control.site, control.positions, control.model["width"]) == ("residual", "output", 64)


def test_generations_made_with_a_version_1_control_still_resume():
    assert (
        ld.load_control(Path(__file__).parent / "control-v1.safetensors").digest()
        == "a5ab64e82c80e5e0"
    )


def test_a_version_2_control_opens():
    control = ld.load_control(Path(__file__).parent / "control-v2.safetensors")
    french, german = control["fr"], control["de"]
    assert (french.places.tolist(), french.indices.tolist()) == ([[0, 1], [9, 3]], [5, 1])
    assert (french.layer, french.operation, control.edit_first_token) == (None, "add", True)
    assert (german.template, german.size) == ("German: {source}", 0)


def test_find_takes_up_its_own_version_1_file(tiny, tmp_path):
    """The corpus digest is the one that version 1 recorded for this search."""
    search = ControlSearch(tiny, CORPUS, "fr", FIXED)
    (control,) = search.run(tmp_path)
    names = [field.name for field in dataclasses.fields(ld.Recipe)]
    later = names[names.index("source_lang") :]
    settings = {key: value for key, value in search.identity.settings.items() if key not in later}
    record = {"settings": settings | {"corpus": "e0d750a4b33a1d93"}}
    dataclasses.replace(control, record=record).save(tmp_path / "control")
    assert search.run_to_file(tmp_path / "control").record == record


def test_a_killed_find_repeats_no_measurement_and_no_trial(tiny, tmp_path, monkeypatch):
    recipe, out = ld.Recipe("paper", layer=2, sentences=8, tuning_sentences=5), tmp_path / "control"
    whole, add, added = ld.find_control(tiny, CORPUS, "fr", recipe), Journal.add, []

    def add_or_die(journal, row):
        add(journal, row)
        added.append((row["alpha"], row["example"]))
        if len(added) == 9:
            raise KeyboardInterrupt

    monkeypatch.setattr(Journal, "add", add_or_die)
    with pytest.raises(KeyboardInterrupt):
        ControlSearch(tiny, CORPUS, "fr", recipe).run_to_file(out)
    with pytest.raises(ld.InputError, match=r"other settings \(seed\)"):
        ControlSearch(tiny, CORPUS, "fr", dataclasses.replace(recipe, seed=1)).run_to_file(out)
    monkeypatch.setattr(measurements, "measure", None)
    resumed = ControlSearch(tiny, CORPUS, "fr", recipe).run_to_file(out)
    assert len(set(added)) == len(added) > 9 and list(tmp_path.iterdir()) == [out]
    assert (resumed.digest(), resumed["fr"].tuning) == (whole.digest(), whole["fr"].tuning)
