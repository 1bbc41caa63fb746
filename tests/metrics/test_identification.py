import json
import random
import unicodedata

import pytest
import sacrebleu

import langdims_jax as ld
from tests.helpers import ENGLISH, FRENCH, SHARED, disguised, needs_shared

FLORES = SHARED / "flores101/flores101_dataset/devtest"


def sample(lang):
    return ld.read_corpus("sample", [lang])[lang]


def flores(name):
    return (FLORES / f"{name}.devtest").read_text("utf-8").splitlines()


@needs_shared
def test_human_text_is_recognised_in_nearly_every_language_and_english_is_not():
    names, low, english = [path.stem for path in FLORES.glob("*.devtest")], [], flores("eng")[:50]
    for name in names:
        lines = flores(name)
        random.Random(0).shuffle(lines)
        if ld.score(lines[:100], name, lines[100:200]).acc < 85:
            low.append(name)
        if name != "eng":
            assert ld.score(english, name, lines[:50]).acc < 5, name
    assert len(names) == 102 and len(low) <= 0.05 * len(names), low


@needs_shared
@pytest.mark.parametrize("name", ["bos", "som", "yor", "hrv", "msa", "swh", "wol"])
def test_the_result_names_the_identifier_that_knows_the_language(name):
    found = ld.score(flores(name)[:200], name, flores(name)[200:400])
    assert found.identifier == "character n-grams of 200 sentences" and found.reference_acc > 85


def test_a_language_without_a_label_is_identified_by_its_references_or_a_corpus(cli, tmp_path):
    own = disguised(FRENCH)
    assert ld.score(own[:50], "ryu", own[50:]).acc >= 90
    for other in (ENGLISH, FRENCH, sample("ja"), ["", "123 !"] * 25):
        assert ld.score(other[:50], "ryu", own[50:]).acc == 0
    (tmp_path / "ryu.txt").write_text("\n".join(own[50:]))
    (tmp_path / "outputs").write_text("\n".join(own[:50]))
    command = "score", f"--generations={tmp_path / 'outputs'}", "--lang=ryu", f"--corpus={tmp_path}"
    assert cli(*command)["acc"] >= 90 <= cli(*command, "--task=chat")["pass_rate"]


def test_fasttext_stays_the_judge_where_it_works():
    found = ld.score(sample("it")[:50], "it", sample("it")[50:])
    assert (found.identifier, found.reference_acc) == ("lid.176.ftz", 100)
    assert ld.score(FRENCH[:20], "de", FRENCH[20:40]).reference_acc == 0


@pytest.mark.parametrize(
    ("lang", "references", "message"),
    [
        ("sw", None, "cannot identify Swahili"),
        ("nl", FRENCH, "are in French"),
        ("ryu", ENGLISH, "are in English"),
    ],
)
def test_a_score_that_would_mislead_is_refused(lang, references, message):
    with pytest.raises(ld.InputError, match=message):
        ld.score(FRENCH, lang, references)


@pytest.mark.parametrize(
    ("text", "right", "wrong"),
    [
        ("我们需要更多时间来完成这个项目。", "zh", "zh-Hant"),
        ("Ово је реченица која је написана на српском језику.", "sr", "sr-Latn"),
        ("यह वाक्य हिंदी में लिखा गया है।", "hi", "hi-Latn"),
        ("هذه الجملة مكتوبة باللغة العربية.", "ar", "arb_Latn"),
    ],
)
def test_another_script_is_a_failure(text, right, wrong):
    assert [ld.score([text] * 12, x, [text] * 12).acc for x in (right, wrong)] == [100, 0]


def test_traditional_characters_pass_as_such():
    assert (
        ld.score(
            ["我们需要更多时间来完成这个项目。", "我們需要更多時間來完成這個項目。"], "zh-Hant"
        ).acc
        == 50
    )


@pytest.mark.parametrize("lang", ["fr", "ko"])
def test_decomposed_text_scores_like_composed_text(lang):
    composed = sample(lang)[:20]
    decomposed = [unicodedata.normalize("NFD", text) for text in composed]
    for outputs, references in ((composed, decomposed), (decomposed, composed)):
        found = ld.score(outputs, lang, references)
        assert (found.acc, found.bleu, found.chrf) == pytest.approx((100, 100, 100))


def test_rows_without_a_reference_are_left_out_and_counted(cli, tmp_path):
    rows = [
        {"output": text, "reference": [text, " ", text, None][n % 4]}
        for n, text in enumerate(FRENCH[:8])
    ]
    (tmp_path / "x.jsonl").write_text("\n".join(map(json.dumps, rows)))
    found = cli("score", f"--generations={tmp_path / 'x.jsonl'}", "--lang=fr")
    keys = "n", "unreferenced", "bleu", "acc_x_bleu", "chrf"
    assert [found[key] for key in keys] == pytest.approx([8, 4, 100, 100, 100])


def test_several_references_score_as_in_sacrebleu(cli, tmp_path):
    outputs, streams = FRENCH[:9], [[x[9:] for x in FRENCH[:9]], [x[:-14] for x in FRENCH[:9]]]
    rows = [{"output": x, "reference": own} for x, *own in zip(outputs, *streams, strict=True)]
    files = {"x.jsonl": map(json.dumps, rows), "hyp.txt": outputs, "a": streams[0], "b": streams[1]}
    for name, lines in files.items():
        (tmp_path / name).write_text("\n".join(lines))
    plain = f"--generations={tmp_path}/hyp.txt", f"--references={tmp_path}/a,{tmp_path}/b"
    for flags in ([f"--generations={tmp_path}/x.jsonl"], plain):
        found = cli("score", "--lang=fr", *flags)
        assert found["corpus_bleu"] == pytest.approx(sacrebleu.corpus_bleu(outputs, streams).score)
        assert found["chrf"] == pytest.approx(sacrebleu.corpus_chrf(outputs, streams).score)
        assert all("nrefs:2" in each for each in found["signatures"])


def test_plain_files_keep_their_empty_outputs_and_must_be_of_one_length(cli, refused, tmp_path):
    (tmp_path / "hyp.txt").write_text(f"\n{FRENCH[1]}\n\n")
    (tmp_path / "ref.txt").write_text("\n".join(FRENCH[:3]))
    command = "score", f"--generations={tmp_path}/hyp.txt", f"--references={tmp_path}/ref.txt"
    assert cli(*command, "--lang=fr")["empty"] == pytest.approx(200 / 3)
    (tmp_path / "ref.txt").write_text("\n".join(FRENCH[:4]))
    assert "has 3 outputs, but" in refused(*command, "--lang=fr")


@pytest.mark.parametrize("arguments", [("Oui", "fr"), (["a", "b", "c"], "fr", "Oui")])
def test_one_string_is_no_list(arguments):
    with pytest.raises(ld.InputError, match="as a list"):
        ld.score(*arguments)


def test_korean_is_scored_by_character():
    references = sample("ko")[:9]
    outputs = [text[1:] for text in references]
    expected = sacrebleu.corpus_bleu(outputs, [references], tokenize="char").score
    assert ld.score(outputs, "ko", references).corpus_bleu == pytest.approx(expected)


def test_reasoning_is_never_scored():
    outputs = [f"<think>{ENGLISH[0]}</think>\n\n{FRENCH[0]}", f"<think>{FRENCH[1]}"]
    found = ld.score(outputs, "fr", FRENCH[:2])
    assert (found.acc, found.bleu, found.empty) == pytest.approx((50, 100, 50))
    assert ld.score_answers(outputs, "fr").passed == 50
