"""What a release stored opens whole, and resumes on the model that made it."""

import json
import shlex
import shutil
from pathlib import Path

import pytest

import langdims_jax as ld
from langdims_jax.finetune.stage import Trainee
from langdims_jax.runtime.generate import scheduler
from langdims_jax.runtime.states import embedding
from langdims_jax.typology import batched
from tests.t5s import assert_same_model

STORED = Path(__file__).with_name("0.4.0")
LINES = (STORED / "commands.txt").read_text().splitlines()
COMMANDS = {line.split()[0]: shlex.split(line) for line in LINES if not line.startswith("#")}


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "copy"))


def rows(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


@pytest.mark.parametrize("name", COMMANDS)
def test_a_finished_output_is_taken_up_and_nothing_is_made_again(name, cli, monkeypatch):
    for owner, work in (
        (scheduler.TextScheduler, "run"),
        (embedding, "launch"),
        (batched, "_bases"),
    ):
        monkeypatch.setattr(owner, work, None)
    monkeypatch.setattr(Trainee, "train", None)
    cli(*COMMANDS[name])
    for kind in ("jsonl", "npy", "safetensors"):
        for path in (x.relative_to(STORED) for x in (STORED / "outputs").rglob(f"*.{kind}")):
            if "differences" not in path.name and path.parent.name != "sweep":
                assert path.read_bytes() == (STORED / path).read_bytes(), path


def test_a_killed_generate_resumes_and_then_knows_its_whole_model(cli, refused):
    command = *COMMANDS["generate"], "--out=killed/generations.jsonl"
    assert cli(*command)["resumed"] == 3
    found, whole = (rows(f"{x}/generations.jsonl") for x in ("killed", "outputs"))
    assert [row["prompt"] for row in found] == [row["prompt"] for row in whole]
    assert [row["output"].rstrip("\ufffd") for row in found] == [
        row["output"].rstrip("\ufffd") for row in whole
    ]
    Path("inputs/decoder/chat_template.jinja").write_text("")
    assert "other settings (model)" in refused(*command)


def test_a_sweep_grows_and_its_rows_are_judged_by_one_rule(cli):
    path = Path("outputs/sweep/generations.jsonl")
    before = rows(path)
    path.write_text("".join(json.dumps(row | {"success": True}) + "\n" for row in before))
    assert len(cli(*COMMANDS["sweep"], "--alphas=1,2,3")["results"]) == 3
    after = [{key: row[key] for key in row if key != "usable"} for row in rows(path)]
    assert all(row in after for row in before)


def test_a_checkpoint_of_version_2_resumes(cli, monkeypatch):
    monkeypatch.setattr(Trainee, "load", None)  # only the checkpoint can supply the weights
    cli(*COMMANDS["finetune"], "--out=killed/run")
    assert_same_model(Path("outputs/run"), Path("killed/run"))
    assert cli(*COMMANDS["finetune"], "--out=killed/run")["n"] == 4


def test_a_control_of_version_2_fits_its_model_after_it_is_saved_again():
    ld.load_control("outputs/control.safetensors").save("again")
    ld.load_control("again").require_fit(ld.LanguageModel("inputs/decoder"))
