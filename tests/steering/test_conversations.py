import csv
import json
import shutil

import pytest

import langdims_jax as ld
from langdims_jax.data.conversations import as_prompt
from langdims_jax.metrics.user_language import user_language
from tests.helpers import ENGLISH, FRENCH, Oracle

TEMPLATE = "{{ bos_token }}{% for x in messages %}{{ x.role }}: {{ x.content }}\n{% endfor %}Bot:"
DECODING = ld.Decoding(8)


def talk(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": x} for n, x in enumerate(texts)]


@pytest.fixture(scope="module")
def folder(tiny_folder, tmp_path_factory):
    folder = shutil.copytree(tiny_folder, tmp_path_factory.mktemp("talk") / "model")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def model(folder):
    return ld.load_model(folder, dtype="float32", mesh=1)


def test_messages_and_a_system_prompt_go_through_the_chat_template(model, folder):
    oracle, messages = Oracle(folder), talk(*ENGLISH[:3])
    whole = [{"role": "system", "content": "Be brief."}, *messages]
    text = oracle.tokenizer.apply_chat_template(whole, tokenize=False).removeprefix("<s>")
    expected = [oracle.generate(text, max_new_tokens=8)]
    assert ld.generate(model, messages, decoding=DECODING, system="Be brief.") == expected
    assert ld.generate(model, [whole], decoding=DECODING, system="Not this.") == expected
    assert ld.log_probs(model, whole, [" a", " b"]) == pytest.approx(
        ld.log_probs(model, text, [" a", " b"])
    )


@pytest.mark.parametrize(
    ("texts", "code"),
    [
        ([FRENCH[0]], "fr"),
        ([FRENCH[0].upper()], "fr"),
        ([FRENCH[0], "Oui.", ENGLISH[1]], "en"),
        ([FRENCH[0], ENGLISH[0], "ok"], "fr"),
        (["42", FRENCH[0], "?"], "fr"),
        ([f"{' '.join(ENGLISH[:9])}\n\n¿Cuántos puntos cedió la defensa?"], "es"),
        ([f"Was macht dieser Code genau?\n```\n{' '.join(ENGLISH[:9])}\n```"], "de"),
        (["今日はいい天気ですね。"], "ja"),
        (["Merci beaucoup"], "fr"),
        (["123"], None),
    ],
)
def test_the_users_language(texts, code):
    assert user_language(as_prompt(talk(*texts))) == code


def test_auto_steers_each_prompt_into_its_own_language(model, control, caplog):
    prompts = [talk(FRENCH[0], "Oui.", "ok"), ENGLISH[0], "Wie spät ist es heute in Berlin?"]
    found = ld.generate(model, prompts, control, "auto", DECODING)
    assert found == ld.generate(model, prompts, control, ["fr", None, None], DECODING)
    assert found[0] != ld.generate(model, prompts, decoding=DECODING)[0]
    assert "no German, so 1 prompts" in caplog.text and "English" not in caplog.text


@pytest.mark.parametrize("kind", ["jsonl", "csv"])
def test_a_file_of_conversations(kind, cli, model, folder, control, tmp_path):
    rows = [
        {"messages": talk(FRENCH[0], "Oui.", "ok")},
        {"prompt": ENGLISH[0], "system": "Be brief."},
    ]
    with (path := tmp_path / f"prompts.{kind}").open("w", newline="", encoding="utf-8") as file:
        if kind == "jsonl":
            file.writelines(f"{json.dumps(row)}\n" for row in rows)
        else:
            cells = [["Messages", "prompt", "system"], [json.dumps(rows[0]["messages"]), "", ""]]
            csv.writer(file).writerows([*cells, ["", *rows[1].values()]])
    control.save(tmp_path / "control")
    flags = f"--model={folder}", "--dtype=float32", "--mesh=1", "--max_new_tokens=8", "--lang=Auto"
    command = "generate", *flags, f"--control={tmp_path}/control", f"--prompts={path}"
    assert cli(*command, f"--out={tmp_path}/out.jsonl")["resumed"] == 0
    assert cli(*command, f"--out={tmp_path}/out.jsonl")["resumed"] == 2
    found = list(map(json.loads, (tmp_path / "out.jsonl").read_text("utf-8").splitlines()))
    assert [row["lang"] for row in found] == ["fr", "en"]
    prompts = [rows[0]["messages"], as_prompt(ENGLISH[0], "Be brief.")]
    assert [x["output"] for x in found] == ld.generate(
        model, prompts, control, ["fr", None], DECODING
    )


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        (talk("a", "b"), {}, "end with a user's message"),
        ([{"role": "robot", "content": "a"}], {}, "needs a `role`"),
        ([{"role": "user", "content": None}], {}, "`content` that is text"),
        (talk("a"), {"chat": False}, "need the chat template"),
    ],
)
def test_bad_conversations_are_refused(prompt, options, cause, tiny):
    with pytest.raises(ld.InputError, match=cause):
        ld.generate(tiny, prompt, **options)
