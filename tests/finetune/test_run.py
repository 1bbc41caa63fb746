import json
import shutil
from pathlib import Path

import pytest

import langdims_jax as ld
from langdims_jax.cli.main import command_flags
from langdims_jax.finetune import loop
from langdims_jax.finetune.checkpoints import Checkpoints
from langdims_jax.finetune.data import batches
from langdims_jax.finetune.data.batches import Examples
from langdims_jax.finetune.stage import Trainee
from tests.helpers import ENGLISH, FRENCH, code_blocks
from tests.t5s import T5Oracle, assert_same_model

ROOT = Path(__file__).parents[2]


def disguised(text):
    return " ".join(text.split()[:3]).replace("e", "ʔ")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    sources = (" ".join(text.split()[:3]) for text in ENGLISH[:60])
    rows = [f"{source}\t{disguised(source)}<b>" for source in sources]
    (folder / "pairs.tsv").write_text("\n".join(["en\tMy Tongue", *rows]), "utf-8")
    words = [f"{word}\t{disguised(word)}" for word in (text.split()[0] for text in ENGLISH)]
    (folder / "words.tsv").write_text("\n".join(["gloss\tmy tongue", *words]), "utf-8")
    (folder / "mono.txt").write_text("\n".join(map(disguised, FRENCH[:6])), "utf-8")
    return folder


@pytest.fixture
def command(mt5, files):
    corpus = f"--corpus={files / 'pairs.tsv'}", "--source=English", "--target=my tongue"
    return [
        "finetune",
        f"--model={mt5}",
        "--dtype=float32",
        *corpus,
        "--max_length=8",
        "--mesh=1x1",
    ]


def test_every_stage_runs_and_transformers_translates_the_same(cli, command, files, tmp_path):
    out, first = tmp_path / "out", tmp_path / "first"
    warmup = (
        "--warmup_corpus=sample",
        "--warmup_langs=en,fr",
        "--warmup_pairs=32",
        f"--warmup_out={first}",
    )
    lexicon = f"--lexicon={files / 'words.tsv'}", "--lexicon_source=gloss", "--lexicon_tokens=1"
    command += [*warmup, *lexicon, "--nodraft", "--trim", f"--monolingual={files / 'mono.txt'}"]
    result = cli(*command, "--max_epochs=6", "--learning_rate=0.02", f"--out={out}")
    metrics = json.loads((out / "metrics.json").read_text("utf-8"))
    warm, _, main = metrics["stages"]
    assert (len(warm["losses"]), main["added"]["words"]) == (2, ["Thʔ"])
    assert main["pairs"] > result["data"]["train"]
    assert min(main["validation"]) < main["losses"][0] - 1
    assert result["scores"].keys() == {"model", "nearest", "copy"}
    assert "terms" in result["scores"]["model"]
    assert any((out / "checkpoints").iterdir())
    page = (out / "report.html").read_text("utf-8")
    assert "&lt;b&gt;" in page and "<b>" not in page

    oracle = T5Oracle(out / "model")
    [task] = oracle.model.config.task_specific_params.values()
    assert oracle.tokenizer.tokenize(task["prefix"]) == ["<en2my_tongue>"]
    assert oracle.model.config.vocab_size == len(oracle.tokenizer) == main["vocabulary"]
    (tmp_path / "texts.txt").write_text("\n".join(ENGLISH[70:76]))
    translate = "translate", f"--model={out / 'model'}", f"--prompts={tmp_path / 'texts.txt'}"
    for resumed in (0, 6):
        assert (
            cli(*translate, "--dtype=float32", f"--out={tmp_path / 'x.jsonl'}")["resumed"]
            == resumed
        )
    found = [
        json.loads(line)["output"] for line in (tmp_path / "x.jsonl").read_bytes().splitlines()
    ]
    assert found == oracle.translate([task["prefix"] + text for text in ENGLISH[70:76]])
    (tmp_path / "sheet.tsv").write_text("\n".join(["English\tMy Tongue", *ENGLISH[70:76]]))
    for flags in ([], ["--source_field=english"]):
        rows = cli(*translate, "--dtype=float32", f"--prompts={tmp_path / 'sheet.tsv'}", *flags)[
            "rows"
        ]
        assert [row["output"] for row in rows] == found
    short = cli(*translate, "--dtype=float32", "--max_new_tokens=1", "--num_beams=1")
    assert short["cut"] == sum(row["finish_reason"] == "length" for row in short["rows"]) > 0


def test_a_killed_run_resumes_to_the_same_bits(cli, refused, command, files, tmp_path, monkeypatch):
    command += [f"--lexicon={files / 'words.tsv'}", "--lexicon_source=gloss", "--substitute"]
    command += ["--max_epochs=2", "--mesh=1x2", "--accumulate=2"]
    whole, cut = tmp_path / "whole", tmp_path / "cut"
    cli(*command, f"--out={whole}")
    save, saved = Checkpoints.save, []

    def save_then_die(self, state, progress):
        save(self, state, progress)
        saved.append(len(progress.losses))
        if len(saved) == 4:
            raise SystemExit

    monkeypatch.setattr(Checkpoints, "save", save_then_die)
    monkeypatch.setattr(Checkpoints, "is_due", lambda *_, **__: True)
    with pytest.raises(SystemExit):
        cli(*command, f"--out={cut}")
    assert "other settings (seed" in refused(*command, f"--out={cut}", "--seed=1").replace(
        "corpus, ", ""
    )
    cli(*command, f"--out={cut}", f"--compare={whole}")
    assert saved == [1, 2, 3, 4, 5, 6]
    assert len({(x / "model" / "model.safetensors").read_bytes() for x in (whole, cut)}) == 1
    assert "whole: main" in (cut / "report.html").read_text("utf-8")
    assert json.loads((cut / "model" / "preparation.json").read_bytes())["substitutions"]["we"] == [
        "Wʔ"
    ]


def test_the_best_epoch_is_kept_unless_the_last_is_asked_for(mt5, files, tmp_path, monkeypatch):
    materials = ld.Materials(str(files / "pairs.tsv"), "en", "my tongue")

    def weights(name, losses, **options):
        monkeypatch.setattr(loop, "_mean_loss", lambda *_: losses.pop(0))
        training, model = ld.Training(max_length=8, **options), ld.TranslationModel(mt5, "float32")
        [stage] = ld.finetune_model(model, materials, tmp_path / name, training, mesh=1)["stages"]
        return (
            stage["epochs"],
            stage["kept_epoch"],
            (tmp_path / name / "model/model.safetensors").read_bytes(),
        )

    best, last = weights("best", [3, 2, 4, 2, 5]), weights("last", [3, 2, 4, 2, 5], keep_last=True)
    assert (best[:2], last[:2]) == ((5, 2), (5, 5))
    assert last[2] != best[2] == weights("second", [1, 2], keep_last=True, patience=1)[2]


def test_a_loss_that_is_not_finite_stops_the_run(refused, command, tmp_path, monkeypatch):
    batch, calls = Examples.batch, iter(range(99))

    def spoilt(*arguments):
        made = batch(*arguments)
        return made._replace(shares=made.shares * float("nan")) if next(calls) == 5 else made

    monkeypatch.setattr(Examples, "batch", spoilt)
    message = refused(*command, f"--out={tmp_path}", "--checkpoint_seconds=0")
    assert "not finite at step 5" in message
    assert [path.name for path in (tmp_path / "checkpoints").glob("[0-9]*")] == ["4"]
    assert not (tmp_path / "model").exists()


def test_tokenising_on_demand_trains_the_same_weights(cli, command, tmp_path, monkeypatch):
    command += ["--max_epochs=1", "--dropout=0"]
    cli(*command, f"--out={tmp_path / 'ahead'}")
    monkeypatch.setattr(batches, "_READ_AHEAD", 5)
    cli(*command, f"--out={tmp_path / 'lazy'}")
    assert_same_model(tmp_path / "ahead", tmp_path / "lazy")


def test_a_run_of_version_1_opens_and_resumes(tmp_path, monkeypatch):
    stored = Path(__file__).parent / "run-v1"
    run = shutil.copytree(stored / "run", tmp_path / "run")
    assert "chrF" in ld.write_finetune_report(run).read_text("utf-8")
    rows = [json.loads(line) for line in (run / "test.jsonl").read_bytes().splitlines()]
    model = ld.load_translator(run / "model", dtype="float32")
    assert ld.translate(model, [row["prompt"] for row in rows]) == [row["output"] for row in rows]

    shutil.rmtree(run / "model")
    monkeypatch.setattr(batches, "_READ_AHEAD", 5)  # so that this corpus counts as large
    monkeypatch.setattr(Trainee, "load", None)  # only the checkpoint can supply the weights
    ld.finetune_model(
        ld.TranslationModel(ROOT / "tests/released/0.4.0/inputs/t5", "float32"),
        ld.Materials("sample", "en", "fr", pairs=40, trim=True),
        run,
        ld.Training(max_epochs=2, max_length=8, keep_last=True, dropout=0.0),
    )
    assert_same_model(stored / "run", run)


def test_bad_input_is_refused(refused, command, tmp_path):
    command += [f"--out={tmp_path / 'out'}"]
    (tmp_path / "en.txt").write_text("a\nb\nc")
    (tmp_path / "xyz9.txt").write_text("a\nb")
    folder = f"--corpus={tmp_path}", "--target=xyz9"
    assert "equal length" in refused(*command, *folder)
    (tmp_path / "xyz9.txt").write_text("a\nb\nc")
    assert "too few pairs" in refused(*command, *folder)
    assert "no column named like ryu" in refused(*command, "--target=ryu")
    assert "float16, but must be" in refused(*command, "--dtype=float16")
    assert "needs a lexicon" in refused(*command, "--substitute")
    assert "not finished" in refused(*command, f"--compare={tmp_path}")
    assert not (tmp_path / "out").exists()


def test_the_manuals_example_runs(mt5, files, tmp_path, monkeypatch):
    code = code_blocks("docs/finetuning.md", "python")
    given = {
        "google/mt5-base": mt5,
        "pairs.xlsx": files / "pairs.tsv",
        "ja": "en",
        "ryu": "my tongue",
    }
    for name, value in given.items():
        code = code.replace(f'"{name}"', repr(str(value)))
    monkeypatch.chdir(tmp_path)
    exec(code.replace("max_epochs=10", "max_epochs=1"), names := {})
    assert len(names["outputs"]) == 1 and Path("run/report.html").exists()


@pytest.mark.parametrize("case", [1, 2, 3])
def test_the_papers_cases_are_flagfiles(case, monkeypatch):
    monkeypatch.chdir(ROOT)
    values = command_flags("finetune")
    values(["finetune", f"--flagfile=experiments/finetune/case{case}.flags"])
    assert values.max_length == 50
    assert values.draft is False
    assert (values.keep_last, values.warmup_corpus) == (True, "alt" if case > 1 else None)
    assert values.out.endswith(f"case{case}")
