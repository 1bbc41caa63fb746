import collections
import csv
import dataclasses
import itertools
import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pytest

import langdims_jax as ld
from langdims_jax.steering.measure import measurements
from langdims_jax.steering.measure.draws import SentenceDraws
from langdims_jax.steering.methods import method_names
from langdims_jax.steering.search import tournament, trials
from langdims_jax.steering.sweeps.analyses import Rankings, points
from langdims_jax.steering.sweeps.plan import SweepPlan
from langdims_jax.steering.sweeps.results import OVERALL, results, table
from tests.helpers import ENGLISH, FRENCH, assert_same_results

LINES = {lang: ld.read_corpus("sample", [lang])[lang] for lang in ("en", "fr", "de")}
CORPUS = {lang: lines[:40] for lang, lines in LINES.items()}
DECODING = ld.Decoding(8, "\n", 1.1)
GRID = ld.Grid(methods=["paper"], layers=[2, 3], alphas=[1, 2])


def generations(folder):
    return [
        json.loads(line) for line in Path(folder, "generations.jsonl").read_bytes().splitlines()
    ]


def read_results(folder):
    with Path(folder, "results.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def run(tiny, tmp_path):
    """Sweeps into `tmp_path / "out"`, on five French and three German test sentences."""
    rows = [
        {"en": LINES["en"][n], "fr": LINES["fr"][n], "de": LINES["de"][n] * (n < 93)}
        for n in range(90, 95)
    ]
    (tmp_path / "test.jsonl").write_text("\n".join(map(json.dumps, rows)))

    def sweep(grid=GRID, langs="fr", recipe=None, corpus=CORPUS, test=tmp_path / "test.jsonl"):
        return ld.sweep(tiny, corpus, test, langs, tmp_path / "out", grid, recipe, DECODING)

    return sweep


def test_every_cell_gives_what_find_generate_and_score_give(run, tiny, monkeypatch):
    monkeypatch.setattr(trials, "_CELLS_A_PROMPT", 7)
    monkeypatch.setattr(trials, "MAX_SPECS", 20)
    axes = {"layers": [1, 3], "alphas": [2], "ks": [5, 20], "anchors": [1, 2], "seeds": [0, 1]}
    folder = run(ld.Grid(sentences=[10], **axes), recipe=ld.Recipe(neuron_sentences=10))
    rows, outputs = read_results(folder.path), generations(folder.path)
    assert collections.Counter(row["method"] for row in rows) == {
        **{"paper": 24, "random": 8, "diffmean": 4, "distilled": 4, "none": 1, "named": 1},
        **dict.fromkeys(("recover", "clamp", "kojima", "lape", "lape_zero"), 2),
    }
    assert len(outputs) == 5 * len(rows) and {row["chosen"] for row in rows} == {"False"}
    for row in results(folder):
        axes = {key: row[key] for key in ("method", "setting", "layer", "alpha", "k", "anchor")}
        recipe = ld.Recipe(**axes, sentences=10, neuron_sentences=10, seed=row["seed"] or 0)
        template = "{source}" if row["method"] == "named" else "plain"
        prompts = [ld.fill_template(template, source) for source in ENGLISH[90:95]]
        control = ld.find_control(tiny, CORPUS, "fr", recipe)
        expected = ld.generate(tiny, prompts, control, decoding=DECODING)
        wanted = (axes | {"seed": row["seed"]}).items()
        found = sorted(
            (each["example"], each["output"]) for each in outputs if wanted <= each.items()
        )
        assert found == list(enumerate(expected))
        scores = dataclasses.asdict(ld.score(expected, "fr", FRENCH[90:95], ENGLISH[90:95]))
        del scores["signatures"], scores["unreferenced"]
        assert {key: row[key] for key in scores} == pytest.approx(scores)


def test_a_larger_grid_generates_and_measures_only_what_is_new(run, monkeypatch):
    before = generations(run().path)
    with monkeypatch.context() as patch:
        patch.delattr(measurements, "measure")
        folder = run(dataclasses.replace(GRID, alphas=[2.0, 3, 1]))
    assert generations(folder.path)[:20] == before and len(generations(folder.path)) == 30
    folder = run(dataclasses.replace(GRID, layers=[2], alphas=[1]), langs="de")
    assert len(generations(folder.path)) == 33 and len(read_results(folder.path)) == 7


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"recipe": ld.Recipe(template="plain")}, r"other settings \(template\)"),
        ({"corpus": {lang: lines[:30] for lang, lines in CORPUS.items()}}, "corpus in English"),
        ({"test": ld.Task("sample", test_sentences=1)}, "test in French"),
        ({"grid": dataclasses.replace(GRID, select=True)}, "select"),
        ({"recipe": ld.Recipe(layer=2)}, "layer is an axis"),
    ],
)
def test_other_settings_on_the_same_folder_are_refused(run, change, message):
    before = generations(run().path)
    with pytest.raises(ld.InputError, match=message):
        run(**change)
    assert generations(run().path) == before


def test_files_of_another_origin_are_not_overwritten(run, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "results.csv").write_text("mine")
    with pytest.raises(ld.InputError, match="results.csv exists already"):
        run()


def test_a_killed_sweep_resumes_to_the_same_results(cli, tiny_folder, tmp_path):
    flags = f"--model={tiny_folder}", "--dtype=float32", "--corpus=sample", "--test=sample"
    flags += "--test_sentences=6", "--langs=fr", "--methods=paper", "--layers=1:3"
    flags += "--alphas=0.5:2:0.5", "--max_new_tokens=20", "--batch_size=2", "--cost_sentences=2"
    cut, file = tmp_path / "cut", tmp_path / "cut" / "generations.jsonl"
    with subprocess.Popen(
        [sys.executable, "-m", "langdims_jax", "sweep", *flags, f"--out={cut}"]
    ) as run:
        while run.poll() is None and not (file.exists() and file.read_bytes().count(b"\n") >= 5):
            time.sleep(0.005)
        run.kill()
    kept = file.read_bytes()
    file.write_bytes(kept + b'{"method": "pa')
    assert 5 <= kept.count(b"\n") < 72
    resumed, whole = (cli("sweep", *flags, f"--out={out}") for out in (cut, tmp_path / "whole"))
    assert file.read_bytes().startswith(kept) and len(generations(cut)) == 72
    assert_same_results(resumed["results"], whole["results"])
    assert len(whole["results"]) == 12


@pytest.mark.parametrize("adaptive", [True, False])
def test_settings_are_chosen_on_validation_with_one_budget_and_scored_on_test(run, adaptive):
    recipe = ld.Recipe(tuning_sentences=5, neuron_sentences=10)
    folder = run(ld.Grid(budget=6, adaptive=adaptive), recipe=recipe)
    rows = collections.defaultdict(list)
    for row in generations(folder.path):
        rows[row["split"], row["method"], row["setting"]].append(row)
    tuned = [key[1:] for key in rows if key[0] == "validation"]
    assert {method for method, _ in tuned} == set(method_names()) - {"none", "named"} and len(
        tuned
    ) == 10
    for method in tuned:
        tried = collections.defaultdict(list)
        for row in rows["validation", *method]:
            tried[row["layer"], row["alpha"], row["k"]].append(row["quality"])
        assert sorted(map(len, tried.values())) == ([1, 1, 1, 3, 5, 5] if adaptive else [5] * 6)
        (tested,) = {(row["layer"], row["alpha"], row["k"]) for row in rows["test", *method]}
        assert sum(tried[tested]) == max(sum(each) for each in tried.values() if len(each) == 5)
        assert {row["source"] for row in rows["test", *method]} == set(ENGLISH[90:95])
    held = {frozenset(row["source"] for row in rows["validation", *method]) for method in tuned}
    assert len(held) == 1 and held.pop() < set(CORPUS["en"])


def test_a_listed_grid_sets_the_budget_of_the_other_methods(run):
    grid = dataclasses.replace(GRID, methods=["paper", "kojima", "lape"], select=True)
    folder = run(grid, recipe=ld.Recipe(tuning_sentences=1, neuron_sentences=10))
    tried = collections.Counter(cell.method for cell in folder.cells("validation"))
    assert tried == {"paper": 4, "kojima": 4, "lape": 4}


def test_the_engine_is_drained_only_when_its_tables_are_full(run, monkeypatch):
    sizes, make = [], tournament.scheduler_for

    def spy(runner, outline, decoding, stops, edit, *rest):
        sizes.append(sum(array.nbytes for array in jax.tree.leaves(edit)))
        return make(runner, outline, decoding, stops, edit, *rest)

    monkeypatch.setattr(tournament, "scheduler_for", spy)
    folder = run(ld.Grid(methods=["paper", "diffmean"], budget=4))
    assert len(sizes) == 1 and folder.cells("validation") and folder.cells("test")
    shutil.rmtree(folder.path)
    monkeypatch.setattr(trials, "_CELLS_A_PROMPT", 4)
    monkeypatch.setattr(trials, "MAX_SPECS", 9)
    run(ld.Grid(methods=["paper"], layers=[1, 2, 3], alphas=range(8)))
    assert sizes == sizes[:1] * 4


def test_test_sentences_in_the_corpus_are_neither_measured_nor_tuned_on(run, tiny, monkeypatch):
    read, measure = [], measurements.measure
    monkeypatch.setattr(
        measurements, "measure", lambda *args: read.extend(args[1]) or measure(*args)
    )
    corpus = {lang: lines[80:] for lang, lines in LINES.items()}
    folder = run(ld.Grid(methods=["paper"], budget=2), corpus=corpus)
    seen = {tiny.tokenizer.decode(tokens) for tokens in read}
    seen |= {row["source"] for row in generations(folder.path) if row["split"] == "validation"}
    assert len(seen) == 2 * 12 + 3 and not seen & {*ENGLISH[90:95], *FRENCH[90:95]}


@pytest.mark.parametrize(
    ("grid", "selects"),
    [
        (ld.Grid(), True),
        (ld.Grid(layers=[1]), True),
        (ld.Grid(layers=[1], alphas=[1]), False),
        (ld.Grid(methods="recover", alphas=[1]), False),
        (ld.Grid(methods="kojima"), True),
        (ld.Grid(methods="kojima", neuron_ks=5), False),
        (ld.Grid(layers=[1], alphas=[1], select=True), True),
    ],
)
def test_choosing_is_the_default_when_lists_are_left_out(grid, selects):
    assert grid.selects is selects


def test_overall_pools_sentences_and_seeds(run):
    folder = run(dataclasses.replace(GRID, layers=[2], alphas=[2], seeds=[0, 1]), "fr,de")
    (row,), outputs = table(folder), generations(folder.path)
    columns = ([each[key] for each in outputs] for key in ("output", "lang", "reference"))
    expected = ld.score(*columns)
    (point,) = points(folder, "test")
    for name in ("acc", "bleu", "acc_x_bleu", "chrf"):
        value, low, high = row.scores[OVERALL].estimate(name)
        assert value == pytest.approx(getattr(expected, name)) == point.scores[name]
        assert low <= value <= high
    assert expected.n == 16


def test_shared_dimensions_and_agreement_are_those_of_the_controls(run, tiny):
    rankings = Rankings(run(ld.Grid(methods=["paper"]), "fr,de", test=ld.Task()))
    found = {
        (setting, lang): set(
            ld.find_control(tiny, CORPUS, lang, ld.Recipe("paper", setting, 20, 2, 1))[lang].indices
        )
        for setting, lang in itertools.product(("parallel", "monolingual"), ("fr", "de"))
    }
    common = len(found["monolingual", "fr"] & found["monolingual", "de"])
    np.testing.assert_array_equal(
        rankings.shared(["fr", "de"], "monolingual", 20), [[20, common], [common, 20]]
    )
    assert rankings.agreement("fr", [20]) == [
        5 * len(found["parallel", "fr"] & found["monolingual", "fr"])
    ]


def test_question_answering_with_a_template_of_ones_own(run, tiny, tmp_path):
    for name, numbers in (("qa", range(3)), ("dev", range(2, 5))):
        rows = [f"{ENGLISH[n]}\tWho {n}?\t{FRENCH[n]}" for n in numbers]
        (tmp_path / f"{name}.tsv").write_text("\n".join(["Context\tQuestion\tAnswer", *rows]))
    task = ld.Task(tmp_path / "qa.tsv", tmp_path / "dev.tsv", None, "question", "answer")
    recipe = ld.Recipe(template="{context}\nQ: {source}\nA:")
    rows = generations(run(ld.Grid(["none", "paper"], budget=2), recipe=recipe, test=task).path)
    prompts = [f"{ENGLISH[n]}\nQ: Who {n}?\nA:" for n in range(3)]
    found = sorted((row["example"], row["output"]) for row in rows if row["method"] == "none")
    assert found == list(enumerate(ld.generate(tiny, prompts, decoding=DECODING)))
    assert {row["source"] for row in rows if row["split"] == "validation"} == {"Who 3?", "Who 4?"}


def test_a_sweep_into_english(run, tiny):
    folder = run(langs="en", recipe=ld.Recipe(source_lang="fr"))
    assert {(row["source"], row["reference"]) for row in generations(folder.path)} == set(
        zip(FRENCH[90:95], ENGLISH[90:95], strict=True)
    )


def test_a_version_1_sweep_opens(tmp_path):
    shutil.copytree(Path(__file__).parent / "sweep-v1", tmp_path, dirs_exist_ok=True)
    found, stored = list(results(ld.SweepFolder(tmp_path))), read_results(tmp_path)
    assert [row["chrf"] for row in found] == pytest.approx([float(row["chrf"]) for row in stored])
    assert len(found) == 4 and ld.write_report(tmp_path).read_text().count("<img") == 5
    record = json.loads((tmp_path / "sweep.json").read_text())
    (tmp_path / "sweep.json").write_text(json.dumps(record | {"version": 99}))
    with pytest.raises(ld.InputError, match="newer langdims"):
        ld.SweepFolder(tmp_path)


def test_the_report_says_when_the_corpus_is_the_test_set(run, tmp_path):
    grid = dataclasses.replace(GRID, layers=[2], alphas=[1], methods=["diffmean"])
    corpus = {lang: lines[90:95] for lang, lines in LINES.items()}
    assert "The corpus is the test set" in ld.write_report(run(grid, corpus=corpus)).read_text()
    shutil.rmtree(tmp_path / "out")
    page = ld.write_report(run(grid)).read_text()
    assert "The corpus is the test set" not in page and "identified by lid.176.ftz" in page


def test_a_corpus_is_shuffled_once_however_many_cells_draw_from_it(tiny, tmp_path, monkeypatch):
    sizes, shuffle = [], SentenceDraws._shuffle
    monkeypatch.setattr(
        SentenceDraws, "_shuffle", lambda _, n, seed: sizes.append(n) or shuffle(n, seed)
    )
    task = ld.Task("sample", test_sentences=2)
    plan = SweepPlan(tiny, LINES, "fr,de", task, ld.Grid(), ld.Recipe(), DECODING, None)
    assert len(plan.candidates.contests) > 20 and sizes == [98]
