"""The manual's examples run, on small random models in place of those that they name."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import langdims_jax as ld
from langdims_jax.cli.main import command_flags
from tests.helpers import code_blocks

ROOT = Path(__file__).parents[1]
PAGES = {
    path.relative_to(ROOT).as_posix(): path.read_text("utf-8")
    for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")))
}


def commands(page, first_block=False):
    blocks = re.findall(r"```sh\n(.*?)```", PAGES[page], re.DOTALL)[: 1 if first_block else None]
    lines = "".join(blocks).replace("\\\n", "").replace("<model>", "small").splitlines()
    return [shlex.split(line)[1:] for line in lines if line.startswith("langdims ")]


@pytest.fixture
def run_smaller(cli, tiny_folder, mt5, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    smaller = {
        "find": ["--sentences=8", "--tuning_sentences=2"],
        "sweep": ["--test_sentences=2", "--max_new_tokens=2"],
        "typology": ["--draws=5", "--variance=0.5", "--tsne_features="],
        "finetune": [f"--model={mt5}", "--pairs=20", "--max_length=4", "--max_epochs=1"],
    }

    def run(lines):
        for name, *flags in (line for line in lines if line[0] != "demo"):  # which has its own test
            model = [f"--model={tiny_folder}"] * (name not in ("score", "translate"))
            devices = ["--dtype=float32", "--mesh=1"] * (name != "score")
            flags = [flag.replace("=21", "=2") for flag in flags]  # a layer
            cli(name, *flags, *model, *devices, *smaller.get(name, ()))

    return run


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


def test_the_readmes_commands_run_on_built_in_data(run_smaller, tmp_path):
    run_smaller(commands("README.md"))
    assert len(list(tmp_path.glob("*/report.html"))) == 3 and Path("french.jsonl").exists()


def test_the_readmes_python_runs(tiny_folder, capsys):
    model = f"{str(tiny_folder)!r}, dtype='float32', mesh=1"
    code = re.sub(r'"HuggingFaceTB/.*?"', model, code_blocks("README.md", "python"))
    exec(re.sub(r"layer=\d+", "layer=2", code), {})
    assert capsys.readouterr().out.startswith("[")


@pytest.mark.parametrize(
    ("guide", "made"),
    [("one-language", "*.jsonl"), ("few-pairs", "*.xlsx"), ("feature", "*/predictions.csv")],
)
def test_a_guides_first_commands_run(guide, made, run_smaller, tmp_path):
    (tmp_path / "docs").symlink_to(ROOT / "docs")
    run_smaller(commands(f"docs/guides/{guide}.md", first_block=True))
    assert any(tmp_path.glob(made))


def test_the_guide_to_table_1_starts_with_a_flagfile_that_test_experiments_runs():
    [command] = commands("docs/guides/table-1.md", first_block=True)
    assert command == ["sweep", "--flagfile=experiments/steering/small/table1.flags"]


def test_the_pod_guides_first_command_runs():
    block = re.search(r"```sh\n(.*?)```", PAGES["docs/guides/pod.md"], re.DOTALL)[1]
    assert "--dry_run" in block
    done = subprocess.run(
        ["bash", "-ec", block], cwd=ROOT, capture_output=True, text=True, check=True
    )
    assert "gcloud" in done.stdout + done.stderr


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


def test_the_reference_is_that_of_the_code():
    """docs/reference/generate.py mends it. That has its own process, as tests alter defaults."""
    script = (
        "from generate import *; assert all(x.read_text('utf-8') == y for x, y in pages().items())"
    )
    subprocess.run([sys.executable, "-B", "-c", script], cwd=ROOT / "docs/reference", check=True)
    assert all(f"### {name}\n" in PAGES["docs/reference/api.md"] for name in ld.__all__)


def test_the_results_fit_on_one_page():
    assert len(PAGES["docs/results.md"].splitlines()) < 200
