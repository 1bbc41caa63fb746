import json

import pytest

import langdims_jax as ld
from tests.helpers import ENGLISH, FRENCH


def test_one_foreign_line_fails_an_answer_and_short_ones_are_counted(cli, tmp_path):
    outputs = [
        f"{FRENCH[0]}\nOK then.\n{FRENCH[1]}",
        f"{FRENCH[0]}\n{ENGLISH[1]}",
        "Oui, bien sûr - merci !",
        "",
        "Je ne sais pas du tout, " * 6,
    ]
    (tmp_path / "x.jsonl").write_text("\n".join(json.dumps({"output": x}) for x in outputs))
    found = cli("score", f"--generations={tmp_path / 'x.jsonl'}", "--task=chat", "--lang=fr")
    expected = {"pass_rate": 200 / 3, "passed": 40, "skipped": 40, "looping": 20}
    assert {key: found[key] for key in expected} == pytest.approx(expected)
    assert found["on_topic"] is None


def test_scripts_without_spaces_are_judged_too():
    assert ld.score_answers(["今日は天気がとても良いですね。", "はい。"], "ja").passed == 50


def test_answers_to_other_prompts_are_off_topic():
    own, other, same = FRENCH, FRENCH[50:] + FRENCH[:50], FRENCH[:1] * 100
    found = [
        ld.score_answers(each, "fr", ENGLISH).on_topic for each in (own, other, same, [""] * 100)
    ]
    assert found[0] > 50 and max(found[1:3]) < 18 and found[3] == 0
