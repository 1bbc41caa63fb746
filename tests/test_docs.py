"""The manual's examples run, on small random models in place of those that they name."""

import re
import shlex
from pathlib import Path

import pytest

import langdims_jax as ld
from langdims_jax.cli.main import command_flags
from tests.helpers import code_blocks

ROOT = Path(__file__).parents[1]
PAGES = {
    path.relative_to(ROOT).as_posix(): path.read_text("utf-8")
    for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
}


def commands(page):
    lines = code_blocks(page, "sh").replace("\\\n", "").replace("<model>", "small").splitlines()
    return [shlex.split(line)[1:] for line in lines if line.startswith("langdims ")]


def test_the_python_examples_run(tiny_folder, tmp_path, monkeypatch):
    code = re.sub(
        r'"HuggingFaceTB/.*?"', repr(str(tiny_folder)), code_blocks("docs/python.md", "python")
    )
    monkeypatch.chdir(tmp_path)
    exec(re.sub(r"layer=\d+", "layer=2", code).replace("[21, 23]", "[2, 3]"), names := {})
    assert names["edited"].shape == names["states"].shape[1:]


def test_the_experiment_runs_to_its_plot_and_its_sweep(tiny_folder, tmp_path, monkeypatch):
    code = re.sub(
        r'"HuggingFaceTB/.*?"',
        f"{str(tiny_folder)!r}, dtype='float32', mesh=1",
        code_blocks("docs/research.md", "python"),
    )
    monkeypatch.chdir(tmp_path)
    exec(re.sub(r"\b20\b", "2", code).replace("sentences=8", "sentences=2"), names := {})
    assert len(set(names["losses"])) == 5 and Path("french-direction.png").exists()
    assert "PCA of paired differences" in Path("pca-sweep/report.html").read_text("utf-8")


def test_the_readmes_commands_run_on_built_in_data(cli, tiny_folder, mt5, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    smaller = {
        "find": ["--sentences=8", "--tuning_sentences=2"],
        "sweep": ["--test_sentences=2", "--max_new_tokens=2"],
        "typology": ["--draws=5", "--variance=0.5", "--tsne_features="],
        "finetune": [f"--model={mt5}", "--pairs=20", "--max_length=4", "--max_epochs=1"],
    }
    for name, *flags in commands("README.md"):
        model = [f"--model={tiny_folder}", "--dtype=float32", "--mesh=1"] * (name != "score")
        cli(name, *flags, *model, *smaller.get(name, ()))
    assert len(list(tmp_path.glob("*/report.html"))) == 3 and Path("french.jsonl").exists()


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)])
def test_every_command_has_valid_flags(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    for command in commands(page):
        assert len(command_flags(command[0])(command)) == (3 if command[0] == "svcca" else 1)


@pytest.mark.parametrize("page", PAGES)
def test_every_link_leads_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page]):
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings]


def test_every_public_name_loads_and_is_documented():
    assert all(getattr(ld, name) and name in PAGES["docs/python.md"] for name in ld.__all__)
