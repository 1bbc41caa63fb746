"""Questions with gold answers, and open prompts, in `score` and `sweep`."""

import csv
import json

import numpy as np
import pytest

import langdims_jax as ld
from langdims_jax.metrics.questions import is_correct
from tests.helpers import ENGLISH, FRENCH, script_outputs

RIGHT, WRONG = "La réponse à cette question est {}.", "The answer to that question is {}."


@pytest.fixture
def squad(tmp_path):
    (folder := tmp_path / "xquad").mkdir()
    for code, texts, unit in (("en", ENGLISH, "days"), ("fr", FRENCH, "jours")):
        asked = [
            {"id": n, "question": texts[n], "answers": [{"text": f"{n} {unit}"}]} for n in range(6)
        ]
        asked.append({"id": 9, "question": "Why?", "answers": [], "is_impossible": True})
        articles = [{"title": "t", "paragraphs": [{"context": texts[9], "qas": asked}]}]
        (folder / f"xquad.{code}.json").write_text(json.dumps({"version": "1.1", "data": articles}))
    return folder


@pytest.mark.parametrize(
    ("output", "answer", "expected"),
    [
        ("Fueron 308 puntos.", "308", True),
        ("Fueron 3080 puntos.", "308", False),
        ("Ganaron los DENVER broncos!", "The Denver Broncos", True),
        ("Broncos, Denver", "Denver Broncos", False),
        ("答案是黑豹队。", "黑豹", True),
        ("<think>308</think>No sé.", "308", False),
        ("Nothing.", "?", False),
    ],
)
def test_what_counts_as_the_right_answer(output, answer, expected):
    assert is_correct(output, [answer]) is expected


def test_generate_reads_squad_and_score_compares_the_outputs(cli, squad, tiny_folder, tmp_path):
    model = f"--model={tiny_folder}", "--dtype=float32", "--mesh=1", "--max_new_tokens=1"
    rows = cli("generate", *model, f"--prompts={squad}/xquad.en.json", "--chat")["rows"]
    ours = [
        RIGHT.format("0 days"),
        RIGHT.format("1 jours"),
        RIGHT.format("2 jours"),
        RIGHT.format(7),
    ]
    for name, outputs in {"ours": ours, "theirs": ours[:1]}.items():
        outputs += [WRONG.format(f"{n} days") for n in range(len(outputs), 7)]
        lines = (json.dumps(row | {"output": x}) for row, x in zip(rows, outputs, strict=True))
        (tmp_path / name).with_suffix(".jsonl").write_text("\n".join(lines))
    flags = f"--answers={squad}/xquad.fr.json", f"--compare={tmp_path}/theirs.jsonl", "--lang=fr"
    found = cli("score", f"--generations={tmp_path}/ours.jsonl", *flags)
    assert (found["questions"], found["both_right"], round(found["correct"])) == (6, 50, 83)
    assert found["both_right_low"] < 25 < 75 < found["both_right_high"]
    (other,) = found["baselines"].values()
    assert (other["correct"], other["lead"]) == (100, pytest.approx(100 / 3))


def read_results(folder):
    return list(csv.DictReader((folder / "results.csv").read_text("utf-8").splitlines()))


def test_a_sweep_chooses_and_reports_by_both_right(tiny, squad, tmp_path, monkeypatch):
    def script(trial):
        assert (
            trial.example.source.startswith(f"{ENGLISH[9]}\n\n")
            and trial.example.source.split("\n")[-1] in FRENCH
        )
        answer = "rien" if trial.cell.alpha == 1 else trial.example.answers[-1]
        return (WRONG if trial.cell.method == "none" else RIGHT).format(answer)

    script_outputs(monkeypatch, script)
    task = ld.Task(squad, squad, test_sentences=4, cost_sentences=1)
    grid = ld.Grid(["diffmean"], layers=[2], alphas=[1, 2], sentences=[4], select=True)
    ld.sweep(tiny, "sample", task, "fr", out := tmp_path / "sweep", grid, decoding=ld.Decoding(1))
    tested = [x for x in read_results(out) if x["split"] == "test"]
    assert [(x["method"], x["alpha"], x["correct"], x["both_right"]) for x in tested] == [
        ("none", "", "100.0", "0.0"),
        ("named", "", "100.0", "100.0"),
        ("diffmean", "2.0", "100.0", "100.0"),
    ]
    assert "Lead over the instruction" in ld.write_report(out).read_text("utf-8")


def test_open_prompts_get_the_harmonic_mean_of_language_and_relevance(
    cli, tiny, bert, tmp_path, monkeypatch
):
    encoder = ld.load_encoder(bert, dtype="float32", mesh=1)
    outputs, prompts = [FRENCH[0], ENGLISH[5], ENGLISH[2], "la la la la la la la la"], ENGLISH[:4]
    said, asked = (ld.embed(encoder, texts)[-1] for texts in (outputs, prompts))
    cosines = (said * asked).sum(1) / np.linalg.norm(said, axis=1) / np.linalg.norm(asked, axis=1)
    expected = 100 * cosines * [1, 1, 0, 0]  # an echo and a loop
    assert ld.relevance(outputs, prompts, encoder) == pytest.approx(expected, abs=0.01)
    assert ld.relevance([" ".join(FRENCH)], [" ".join(ENGLISH)], encoder)[0] > 0

    script_outputs(monkeypatch, lambda trial: outputs[trial.number])
    lines = [json.dumps({"prompt": x, "output": y}) for x, y in zip(prompts, outputs, strict=True)]
    (path := tmp_path / "open.jsonl").write_text("\n".join(lines))
    task = ld.Task(path, cost_sentences=0, judge=str(bert))
    ld.sweep(
        tiny,
        "sample",
        task,
        "fr",
        out := tmp_path / "sweep",
        ld.Grid(["none"], select=False),
        decoding=ld.Decoding(1),
    )
    scored = cli(
        "score",
        f"--generations={path}",
        "--lang=fr",
        "--task=chat",
        "--relevance",
        f"--judge={bert}",
    )
    for found, success in ((read_results(out)[0], "acc"), (scored, "passed")):
        share, mean = float(found[success]), expected.mean()
        assert float(found["steering_score"]) == pytest.approx(2 / (1 / share + 1 / mean), 1e-2)
    assert "Harmonic mean" in ld.write_report(out).read_text("utf-8")
