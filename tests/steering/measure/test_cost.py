import csv

import numpy as np
import pytest
import torch

import langdims_jax as ld
from langdims_jax.steering.measure.cost import measure_costs
from langdims_jax.steering.requests import resolve
from langdims_jax.steering.search import search
from tests.helpers import ENGLISH, FRENCH, Oracle, hooked, make_checkpoint
from tests.models.decoder.test_parity import GEMMA_4


def expected_cost(oracle, texts, language, layer):
    def overwrite(states):
        states[:, language.indices.tolist()] = language.alpha * torch.tensor(language.values)
        return states

    rows = []
    for tokens in (oracle.tokenizer(text).input_ids[:64] for text in texts):
        usual = torch.tensor(oracle.logits(tokens))[:-1].log_softmax(-1)
        with hooked(oracle, ("residual", layer, slice(1, None), overwrite)):
            steered = torch.tensor(oracle.logits(tokens))[:-1].log_softmax(-1)
        losses = [-x[range(len(x)), tokens[1:]] for x in (steered, usual)]
        rows += torch.stack([*losses, (usual.exp() * (usual - steered)).sum(-1)], 1).tolist()
    steered, usual, kl = np.mean(rows, axis=0)
    return {"perplexity": np.exp(steered), "unsteered_perplexity": np.exp(usual), "kl": kl}


@pytest.mark.parametrize("shares_keys", [False, True])
def test_costs_match_pytorch(shares_keys, tiny, oracle, control, tmp_path):
    if shares_keys:
        oracle = Oracle(make_checkpoint(tmp_path, "gemma4_text", **GEMMA_4))
        tiny = ld.load_model(tmp_path, dtype="float32", mesh=1)
    layers, texts = [1, 4, 2, 3], [*FRENCH[:9], " ".join(FRENCH[:9]), ""]
    specs = [resolve(ld.Steering("fr", layer, positions="output"), control) for layer in layers]
    for found, layer in zip(measure_costs(tiny, specs, texts), layers, strict=True):
        assert found == pytest.approx(expected_cost(oracle, texts[:-1], control["fr"], layer), 1e-3)


@pytest.mark.parametrize("method", ["paper", "distilled"])
def test_find_measures_it_on_text_that_it_did_not_learn_from(method, tiny, monkeypatch, tmp_path):
    read = []
    monkeypatch.setattr(search, "measure_costs", lambda *x: read.extend(x[2]) or measure_costs(*x))
    corpus = {"en": ENGLISH[:6], "fr": FRENCH[:6]}
    recipe = ld.Recipe(method, alpha=1, layer=2 if method == "paper" else None)
    ld.find_control(tiny, corpus, "fr", recipe, cost_sentences=16).save(tmp_path / "control")
    assert len(read) == 32 and not {*read} & {*ENGLISH[:6], *FRENCH[:6]}
    cost = ld.load_control(tmp_path / "control")["fr"].cost
    assert len(cost) == 6 and cost["source_kl"] > 0 < cost["target_kl"]


def test_a_sweep_tabulates_and_plots_it(tiny, tmp_path):
    grid = ld.Grid(["none", "diffmean"], layers=[2], alphas=[1, 4], sentences=[4])
    for count in (0, 2):  # a sweep without costs gains them
        task = ld.Task("sample", test_sentences=2, cost_sentences=count)
        folder = ld.sweep(tiny, "sample", task, "fr", tmp_path, grid, decoding=ld.Decoding(2))
        assert len(folder.costs) == 3 * bool(count)
    none, weak, strong = csv.DictReader(
        (tmp_path / "results.csv").read_text("utf-8-sig").splitlines()
    )
    assert 0 == float(none["source_kl"]) < float(weak["source_kl"]) < float(strong["source_kl"])
    assert none["target_perplexity"] == strong["target_unsteered_perplexity"]
    assert "Language success against" in ld.write_report(tmp_path).read_text("utf-8")
