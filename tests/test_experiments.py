"""Every steering flagfile suits its model's shape, and the small ones run on a random model."""

import dataclasses
import re
from pathlib import Path

import pytest

from langdims_jax.cli import recipe_flags, sweep
from langdims_jax.cli.main import command_flags
from langdims_jax.steering.search.candidates import Candidates
from tests.helpers import make_checkpoint

ROOT = Path(__file__).parents[1]
FLAGFILES = sorted(path.relative_to(ROOT) for path in ROOT.glob("experiments/steering/**/*.flags"))
COMMANDS = {
    path: match[1]
    for path in FLAGFILES
    if (
        match := re.search(rf"# langdims (\w+) --flagfile={path}", (ROOT / path).read_text("utf-8"))
    )
}
SHAPES = {"llama-2-7b": (32, 4096), "llama-2-13b": (40, 5120), "aya-23-8b": (32, 4096)}
FIGURES = {
    "table1": "Language dimensions, monolingual",
    "table2": "two languages share",
    "figure2": "absolute difference",
    "figure3": "Layer and alpha",
    "figure4": "by K",
    "figure5": "by anchor",
    "figure6": "both settings choose",
}


@pytest.fixture(autouse=True)
def at_the_root(monkeypatch):
    monkeypatch.chdir(ROOT)


@pytest.fixture(scope="module")
def deep_folder(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("deep"), num_hidden_layers=32, hidden_size=208)


def parse(command, path):
    values = command_flags(command)
    assert values([command, f"--flagfile={path}"]) == [command]
    return values


@pytest.mark.parametrize("model", [*SHAPES, "small"])
def test_there_is_a_flagfile_for_each_table_and_figure(model):
    assert {path.stem for path in COMMANDS if path.parent.name == model} == {*FIGURES, "figure1"}


@pytest.mark.parametrize("path", FLAGFILES, ids=str)
def test_a_flagfile_parses_and_suits_its_model(path, tiny):
    values = parse(command := COMMANDS.get(path, "find"), path)
    assert values.model
    if command == "find":
        assert recipe_flags.recipe_from(values).edit_first_token or path.stem == "common"
    elif command == "sweep":
        _, grid, recipe, _ = sweep.choices(values)
        layers, width = SHAPES.get(path.parent.name, (32, 960))
        config = dataclasses.replace(tiny.config, layers=layers, width=width)
        grid = dataclasses.replace(grid, methods=grid.methods or "paper", settings="parallel")
        assert Candidates(config, grid, recipe, values.langs).contests


@pytest.mark.parametrize(
    "path", [path for path in COMMANDS if path.parent.name == "small"], ids=str
)
def test_a_small_experiment_runs(path, cli, deep_folder, tmp_path):
    shorter = ["--max_new_tokens=2"] * (COMMANDS[path] == "sweep")
    cli(
        COMMANDS[path],
        f"--flagfile={path}",
        f"--model={deep_folder}",
        f"--out={tmp_path}",
        *shorter,
    )
    if path.stem == "figure1":
        assert (tmp_path / "lens.png").exists()
    else:
        assert FIGURES[path.stem] in (tmp_path / "report.html").read_text(encoding="utf-8")
