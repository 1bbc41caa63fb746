import json

import numpy as np
import pytest
import torch

import langdims_jax as ld
from langdims_jax.cli import find
from langdims_jax.steering.measure import measurements, teacher_outputs
from langdims_jax.steering.measure.distilling import Distiller
from langdims_jax.steering.measure.teacher_outputs import TeacherOutput
from langdims_jax.steering.search import choosing, tournament
from langdims_jax.steering.search.search import Search
from tests.helpers import ENGLISH, FRENCH, Oracle, make_checkpoint, relative_error

QUICK = {"sentences": 10, "tuning_sentences": 2}


def made_up_lessons(model, count):
    def encode(template):
        return model.encode([template.format(text[:20]) for text in ENGLISH[:count]])

    answers = (tokens[1:15] for tokens in model.encode(FRENCH[:count]))
    return list(
        map(TeacherOutput, encode("Say this: {}"), encode("In French, {}:"), answers, strict=True)
    )


@pytest.mark.parametrize(
    "options", [{}, {"family": "gemma2", "sliding_window": 5, "attn_logit_softcapping": 2.0}]
)
def test_the_loss_and_its_gradient_are_pytorchs(options, tmp_path):
    make_checkpoint(tmp_path, head_dim=16, **options)
    model, oracle = ld.load_model(tmp_path, dtype="float32"), Oracle(tmp_path)
    given, distiller = made_up_lessons(model, 4), Distiller(model)
    [exercise] = distiller._exercises(given, distiller._teach(given)[0])
    shifts = np.random.default_rng(0).normal(0, 0.3, (2, 64)).astype("f4")

    def predictions(prompt, answer):
        return oracle.model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 :]

    wanted = [predictions(each.named_prompt, each.answer).detach() for each in given]
    added = torch.tensor(shifts, requires_grad=True)
    for row, layer in enumerate((2, 3)):
        oracle.model.model.layers[layer - 1].register_forward_hook(
            lambda _, x, y, row=row: torch.cat([y[:, :1], y[:, 1:] + added[row]], 1)
        )
    found = [predictions(each.prompt, each.answer) for each in given]
    found, wanted = (torch.cat(each).log_softmax(-1) for each in (found, wanted))
    loss = torch.nn.functional.kl_div(found, wanted, reduction="sum", log_target=True)
    loss.backward()
    assert float(distiller._loss(shifts, exercise)) == pytest.approx(loss.item(), rel=1e-4)
    assert (
        relative_error(np.asarray(distiller._gradient(shifts, exercise)), added.grad.numpy()) < 1e-4
    )


def test_fitting_lowers_the_held_out_loss_and_stays_sparse(tiny):
    fitted = Distiller(tiny).fit(made_up_lessons(tiny, 60), k=6, seed=0)
    assert fitted["losses"][1] < fitted["losses"][0]
    assert set(np.count_nonzero(fitted["shifts"], axis=1)) == {0, 6}


def test_lessons_are_never_tuning_sentences_and_need_no_translations(tiny, monkeypatch):
    seen, row = {"held": []}, Search._row

    def spy(model, decoding, chat, encode, examples, judge):
        seen["lessons"] = {each.source for each in examples["fr"]}
        return teacher_outputs.teacher_outputs(model, decoding, chat, encode, examples, judge)

    def tried(search, split, trial):
        seen["held"].append(trial.example)
        return row(search, split, trial)

    monkeypatch.setattr(measurements, "teacher_outputs", spy)
    monkeypatch.setattr(Search, "_row", tried)
    control = ld.find_control(tiny, {"en": ENGLISH[:12]}, "fr")
    assert control.record["settings"]["method"] == control["fr"].tuning["method"] == "distilled"
    held = {each.source for each in seen["held"]}
    assert (len(seen["lessons"]), len(held), seen["lessons"] & held) == (9, 3, set())


@pytest.mark.parametrize("winner", ["paper", "distilled", "diffmean"])
def test_the_default_is_the_method_that_does_best(winner, cli, tiny_folder, tmp_path, monkeypatch):
    def favouring(row):
        return choosing.points({"quality": row["quality"] + 200 * (row["method"] == winner)})

    monkeypatch.setattr(tournament, "points", favouring)
    inputs = f"--model={tiny_folder}", "--corpus=sample", "--langs=fr", f"--out={tmp_path / 'c'}"
    result = cli("find", *inputs, "--mesh=1", *(f"--{key}={n}" for key, n in QUICK.items()))
    found = result["languages"]["fr"]
    assert (result["method"], found["method"]) == ("auto", winner)
    assert {trial["method"] for trial in found["tuning"]["trials"]} == {
        "paper",
        "distilled",
        "diffmean",
    }
    assert (ld.load_control(tmp_path / "c")["fr"].operation == "add") == (winner != "paper")
    told = found["tuning"]["instruction"]
    assert told["lead"] == pytest.approx(found["tuning"]["quality"] - told["quality"])
    assert ("does better" in find.render(result)) == (told["lead"] < 0)


def test_only_a_choice_that_distilling_lacks_leaves_the_papers_method():
    assert ld.Recipe(layer=5).methods == ld.Recipe(site="pre_mlp").methods == ["paper"]
    assert ld.Recipe(k=5).methods == ["distilled", "paper"]
    assert ld.Recipe(alpha=1).methods == ["distilled", "paper", "diffmean"]
    assert ld.Recipe("distilled", k=5).methods == ld.Recipe(task="chat").methods == ["distilled"]


def test_a_chat_control_is_fitted_on_questions(cli, tiny_folder, tmp_path, monkeypatch):
    asked, complete = [], teacher_outputs.complete

    def spy(model, requests, decoding):
        asked.extend(model.tokenizer.decode(each.prompt) for each in requests)
        return complete(model, requests, decoding)

    monkeypatch.setattr(teacher_outputs, "complete", spy)
    (tmp_path / "own.txt").write_text("\n".join(f"Why {n}?" for n in range(8)))
    command = "find", f"--model={tiny_folder}", "--task=chat", "--langs=de", "--tuning_sentences=2"
    cli(*command, "--sentences=3", f"--out={tmp_path / 'a'}")
    cli(*command, f"--corpus={tmp_path / 'own.txt'}", f"--out={tmp_path / 'b'}")
    assert [text.startswith("User: Why ") for text in asked[3:]] == [True] * 6
    assert all(text.endswith("\nAnswer in German.Bot:") for text in asked)
    assert json.loads(json.dumps(ld.load_control(tmp_path / "a").record))["settings"]["chat"]
