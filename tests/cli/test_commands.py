import dataclasses
import json
import subprocess
import sys
import time

import pytest

import langdims_jax as ld
from langdims_jax.cli import demo
from langdims_jax.cli.main import COMMANDS, command_flags
from langdims_jax.runtime.model import LanguageModel
from langdims_jax.steering.search.find import ControlSearch
from tests.helpers import ENGLISH, FRENCH


def read_rows(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


@pytest.fixture
def model(tiny_folder, tmp_path, monkeypatch, control):
    """Moves to a folder that holds `control`, and returns the flags for its model."""
    monkeypatch.chdir(tmp_path)
    control.save("control")
    return f"--model={tiny_folder}", "--dtype=float32"


def test_find_generate_score(cli, model, tiny, tmp_path):
    (tmp_path / "find.flags").write_text(
        "--corpus=sample\n--langs=French,deu\n--layer=2\n--alpha=1.5"
    )
    found = cli("find", *model, "--flagfile=find.flags", "--out=new/control")
    assert found["languages"]["de"]["k"] == 6
    rows = [
        {"id": n, "source": ENGLISH[n], "reference": FRENCH[n], **({"lang": "de"} if n % 2 else {})}
        for n in range(6)
    ]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    files = "--prompts=in.jsonl", "--out=out.jsonl", "--control=new/control"
    decoding = "--max_new_tokens=12", "--stop=\\n", "--stop=s", "--repetition_penalty=1.1"
    cli("generate", *model, *files, *decoding, "--lang=fr", "--template=Say:\\n{source}")
    expected = ld.generate(
        tiny,
        [f"Say:\n{source}" for source in ENGLISH[:6]],
        ld.load_control("new/control"),
        ["fr", "de"] * 3,
        ld.Decoding(12, ["\n", "s"], 1.1),
    )
    written = read_rows(tmp_path / "out.jsonl")
    assert written == [
        row | {"output": text, "finish_reason": text.finish_reason}
        for row, text in zip(rows, expected, strict=True)
    ]
    record = json.loads((tmp_path / "out.jsonl.meta.json").read_text())
    assert record["flags"]["lang"] == "fr" and record["versions"]["langdims"] == ld.__version__
    scores = cli("score", "--generations=out.jsonl", "--lang=fr")
    assert (scores["n"], scores["chrf"]) == (6, ld.score(expected, "fr", FRENCH[:6]).chrf)


def test_find_resumes_after_a_finished_language(cli, refused, model, monkeypatch):
    command = "find", *model, "--corpus=sample", "--langs=fr,de", "--layer=2", "--out=c"
    find, calls = ControlSearch._find, []

    def interrupted(search, code):
        calls.append(code)
        if calls == ["fr", "de"]:
            raise ld.InputError("stopped")
        return find(search, code)

    monkeypatch.setattr(ControlSearch, "_find", interrupted)
    refused(*command, "--alpha=1")
    assert list(cli(*command, "--alpha=1")["languages"]) == ["fr", "de"]
    assert calls == ["fr", "de", "de"]
    assert "other settings (alpha)" in refused(*command, "--alpha=2")


def test_a_killed_generate_keeps_its_rows_and_resumes(cli, refused, model, tiny, tmp_path):
    (tmp_path / "in.txt").write_text("\n".join(ENGLISH))
    command = "generate", *model, "--prompts=in.txt", "--out=out.jsonl", "--temperature=1"
    command += ("--max_new_tokens=20",)
    out = tmp_path / "out.jsonl"
    with subprocess.Popen(
        [sys.executable, "-m", "langdims_jax", *command, "--batch_size=2"]
    ) as run:
        while run.poll() is None and not (out.exists() and out.read_bytes().count(b"\n") >= 3):
            time.sleep(0.01)
        run.kill()
    assert "unfinished" in refused("score", "--generations=out.jsonl", "--lang=fr")
    assert "other settings (seed)" in refused(*command, "--seed=1")
    assert 3 <= cli(*command)["resumed"] < 100
    expected = ld.generate(tiny, ENGLISH, decoding=ld.Decoding(20, temperature=1))
    assert [row["output"] for row in read_rows(out)] == expected
    assert cli(*command)["resumed"] == 100


FIND = ("find", "--corpus=sample", "--langs=fr", "--out=new")
GENERATE = ("generate", "--out=new")
SWEEP = ("sweep", *FIND[1:], "--test=sample", "--test_sentences=3")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((*FIND, "--model=./no/such/model"), "./no/such/model is neither a folder"),
        ((*FIND, "--langs=Elvishish"), "Unknown language 'Elvishish'"),
        ((*FIND, "--langs=th", "--method=paper"), "has no Thai"),
        ((*FIND, "--langs=en,fr"), "leave it out"),
        ((*FIND, "--corpus=nowhere"), "'nowhere' is no file or folder"),
        ((*FIND, "--corpus=unequal"), "en.txt has 3 lines and unequal/fr.txt has 2"),
        ((*FIND, "--corpus=unequal", "--langs=de", "--method=paper"), "empty: unequal/de.txt"),
        ((*FIND, "--layer=5"), "layer is 5, but must be from 0 to 4"),
        ((*FIND, "--k=65"), "k is 65, but must be from 1 to 64"),
        ((*FIND, "--k=0"), "k is 0"),
        ((*FIND, "--template=Translate"), "has no {source}"),
        ((*FIND, "--dtype=float16"), "float32 or bfloat16"),
        ((*FIND, "--mesh=1x3"), "3 devices"),
        ((*FIND, "--out=long.txt"), "long.txt is not a readable control"),
        ((*FIND, "--barred=64"), "A barred dimension is 64"),
        ((*FIND, "--barred=x"), "--barred=x is not a list"),
        ((*FIND, "--site=pre_mlp", "--layer=0"), "layer is 0, but must be from 1"),
        ((*FIND, "--method=kojima", "--contrast_langs=fr"), "tell French from other languages"),
        ((*FIND, "--method=lape", "--k=385"), "k of lape is 385, but must be from 1 to 384"),
        (
            (*SWEEP, "--methods=paper,magic"),
            "'magic', but must be one of clamp, diffmean, distilled",
        ),
        ((*SWEEP, "--layers=1:5"), "layer is 5"),
        ((*SWEEP, "--layers=1.5"), "--layers=1.5 is not a list"),
        ((*SWEEP, "--alphas=1:0:0.1"), "rising range"),
        ((*SWEEP, "--alphas=nan"), "--alphas=nan"),
        ((*SWEEP, "--alphas=0:1:1e-9"), "--alphas=0:1:1e-9"),
        ((*SWEEP, "--seeds="), "seeds is empty"),
        ((*SWEEP, "--anchors=1", "--setting=parallel"), "belong to the monolingual"),
        ((*SWEEP, "--test="), "Give --test"),
        ((*SWEEP, "--test=nowhere"), "'nowhere' is no file or folder"),
        ((*SWEEP, "--test=wmt16"), "wmt16 has nothing from English into French"),
        ((*SWEEP, "--test=qa.csv", "--template={source}?"), "Give validation examples"),
        ((*SWEEP, "--test=qa.csv", "--validation=qa.csv"), "not also test examples"),
        ((*SWEEP, "--test=qa.csv", "--langs=fr,de"), "qa.csv, line 2 has no `lang`"),
        ((*SWEEP, "--template={context} {source}"), "is no such column"),
        ((*SWEEP, "--test_sentences=100"), "Every corpus sentence is a test sentence"),
        ((*SWEEP, "--out=long.txt"), "must be a folder"),
        (("lens", "--out=new", "--prompt=Hi", "--lang=fr"), "no control"),
        ((*FIND, "--stop=x"), "There is no flag --stop."),
        ((*FIND, "--languages=fr"), "Did you mean --langs?"),
        ((*GENERATE, "--max-new-tokens=3"), "Did you mean --max_new_tokens?"),
        ((*GENERATE, "--no_chat"), "Did you mean --nochat?"),
        (("genrate",), "Did you mean generate?"),
        ((*GENERATE, "--prompts=long.txt"), "long.txt, line 3: the text 'word word"),
        (
            (*GENERATE, "--prompts=langs.csv", "--control=control"),
            "line 3: The control has no German",
        ),
        ((*GENERATE, "--prompts=unequal/de.txt"), "has no prompts"),
        ((*GENERATE, "--prompt=Hi", "--lang=fr"), "no control"),
        ((*GENERATE, "--prompt=Hi", "--max_new_tokens=0"), "max_new_tokens is 0"),
        ((*GENERATE, "--prompt=Hi", "--out=long.txt/out"), "Cannot write"),
        (GENERATE, "--prompts or --prompt"),
    ],
)
def test_bad_input_is_refused_before_weights_load(
    refused, model, tmp_path, monkeypatch, arguments, message
):
    (tmp_path / "unequal").mkdir()
    for name, text in {
        "unequal/en.txt": "a b\nc d\ne f",
        "unequal/fr.txt": "a b\nc d",
        "unequal/de.txt": "\n",
        "long.txt": "short\n\n" + "word " * 2000,
        "langs.csv": "prompt,lang\nHi,fr\nHo,de",
        "qa.csv": "source,reference\nWhy,Parce que",
    }.items():
        (tmp_path / name).write_text(text)
    monkeypatch.delattr(LanguageModel, "decoder")
    assert message in refused(arguments[0], *model, *arguments[1:])
    assert not list(tmp_path.glob("new*"))


def modules_imported_by(*arguments):
    script = (
        "import sys; from langdims_jax.cli.main import run; assert run(sys.argv[1:]) == 0; "
        "print(*sys.modules, file=sys.stderr)"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, *arguments], capture_output=True, text=True, check=True
    )
    return done.stdout, set(done.stderr.split())


@pytest.mark.parametrize("command", COMMANDS)
def test_help_shows_its_own_flags_and_imports_no_jax(command):
    text, modules = modules_imported_by(command, "--help")
    assert ("--generations" in text) == (command == "score") and "--json" in text
    assert not {"jax", "numpy"} & modules
    assert text.index(f"langdims {command} ") < text.index("Most used:") < text.index("--json")
    listed = [line.split()[0][2:] for line in text.splitlines() if line.startswith("  --")]
    assert sorted(listed) == sorted([*command_flags(command), "flagfile"])


def test_score_imports_no_jax(tmp_path):
    (tmp_path / "out.csv").write_text(f'output\n"{FRENCH[0]}"', encoding="utf-8")
    text, modules = modules_imported_by("score", f"--generations={tmp_path}/out.csv", "--lang=fr")
    assert "ACC          100.00" in text and "jax" not in modules


def test_a_known_tokenizer_needs_neither_transformers_nor_torch(model):
    _, modules = modules_imported_by("generate", *model, "--prompt=Hi", "--max_new_tokens=1")
    assert not {"torch", "transformers"} & modules


def test_demo_shows_and_scores_sentences_that_it_did_not_learn_from(cli, model, tiny, monkeypatch):
    corpora = []

    def find(model, corpus, codes, recipe, **options):
        corpora.append(corpus)
        small = dataclasses.replace(recipe, sentences=8, tuning_sentences=2)
        return ld.find_control(model, corpus, codes, small, **options)

    monkeypatch.setattr("langdims_jax.steering.demo.find_control", find)
    result = cli("demo", *model, "--langs=fr", "--compare")
    outputs = result["outputs"]
    assert list(outputs) == ENGLISH[-6:] and not any({*outputs} & {*x["en"]} for x in corpora)
    expected = ld.score([row["French"] for row in outputs.values()], "fr", FRENCH[-6:])
    assert result["scores"]["French"]["chrf"] == expected.chrf
    assert f"chrF {expected.chrf:.1f}" in demo.render(result)
    for source, row in outputs.items():
        (plain,) = ld.generate(
            tiny, ld.fill_template("plain", source), decoding=ld.Decoding(32, "\n", 1.1)
        )
        assert list(row) == ["unsteered", "French", "French, distilled"]
        assert row["unsteered"] == plain.strip()
