import json
import random

import pytest
import sacrebleu

import langdims_jax as ld
from langdims_jax.metrics.failures import failures
from tests.helpers import ENGLISH, FRENCH, SHARED, needs_shared

OUTPUTS = SHARED / "llama2-13b-outputs"
PUBLISHED = {  # rows, ACC, mean sentence BLEU and corpus BLEU of the successes
    "fr": (300, 92.00, 25.51, 27.91),
    "de": (300, 98.67, 17.69, 19.46),
    "zh": (300, 96.67, 17.73, 19.38),
    "ja": (200, 94.50, 10.55, 10.96),
    "es": (100, 98.00, 12.06, 12.51),
}
FIELDS = ("--output_field=trans", "--reference_field=refer")


@needs_shared
@pytest.mark.parametrize("lang", PUBLISHED)
def test_the_authors_outputs_score_as_published(cli, lang):
    result = cli("score", f"--generations={OUTPUTS / lang}.jsonl", f"--lang={lang}", *FIELDS)
    found = [result[key] for key in ("n", "acc", "bleu", "corpus_bleu")]
    assert found == pytest.approx(PUBLISHED[lang], abs=0.005)


@needs_shared
def test_languages_are_pooled_over_sentences(cli, tmp_path):
    rows = [
        json.dumps(json.loads(line) | {"lang": lang})
        for lang in PUBLISHED
        for line in (OUTPUTS / f"{lang}.jsonl").read_bytes().splitlines()
    ]
    (tmp_path / "all.jsonl").write_text("\n".join(rows))
    result = cli("score", f"--generations={tmp_path / 'all.jsonl'}", *FIELDS)
    assert [result["n"], result["acc"], result["bleu"]] == pytest.approx(
        [1200, 95.75, 17.93], abs=0.005
    )


def test_scores_match_sacrebleu():
    good = [reference.replace(" de ", " du ", 1)[:-9] for reference in FRENCH[:6]]
    outputs, references = [*good, ENGLISH[6], ""], FRENCH[:8]
    scores = ld.score(outputs, "French", references, ENGLISH[:8])
    sentences = [sacrebleu.sentence_bleu(a, [b]).score for a, b in zip(good, FRENCH, strict=False)]
    assert (scores.n, scores.acc, scores.empty, scores.copied) == (8, 75, 12.5, 12.5)
    assert scores.bleu == pytest.approx(sum(sentences) / 6)
    assert scores.acc_x_bleu == pytest.approx(0.75 * scores.bleu)
    assert scores.corpus_bleu == pytest.approx(sacrebleu.corpus_bleu(good, [FRENCH[:6]]).score)
    assert scores.chrf == pytest.approx(sacrebleu.corpus_chrf(outputs, [references]).score)


def test_no_success_scores_zero_and_no_references_score_none():
    assert ld.score(ENGLISH[:2], "fr", FRENCH[:2]).acc_x_bleu == 0
    assert ld.score(["Bonjour à tous,\net merci d'être là."], "fr").acc == 100
    assert ld.score(FRENCH[:2], "fr").bleu is None


def test_the_whole_output_is_identified():
    assert ld.score([" ".join(ENGLISH[:2] + FRENCH[:10])], "fr").acc == 100


def test_a_language_that_fasttext_lacks_is_refused():
    with pytest.raises(ld.InputError, match="cannot identify"):
        ld.score(["はいさい"], "ryu")


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        ("Le train du matin est parti en retard.", set()),
        (" ... ", {"empty"}),
        ("Français", {"too_short"}),
        ("pr les pr les pr les", {"looping"}),
        ("早上的火车火车火车火车火车", {"looping"}),
        ("Le train est parti " + "et il est très en retard ce matin, " * 4, {"looping"}),
        ('"The morning train left late today!"', {"copied"}),
        ("早班火车今天晚点了。", set()),
    ],
)
def test_failures(output, expected):
    source, reference = "The morning train left late today.", "Le train du matin est parti tard."
    assert failures(output, source, reference) == expected


@needs_shared
@pytest.mark.parametrize("lang", ["fr", "de", "zh", "ja", "ko", "ar", "ru"])
def test_human_translations_show_next_to_no_failures(lang):
    pairs = ld.read_corpus(SHARED / "flores200", ["en", lang]).pairs("en", lang)
    assert sum(bool(failures(text, source, None)) for source, text in pairs) <= 3


def test_a_loop_is_found_wherever_it_starts_and_whatever_its_period():
    rng = random.Random(0)
    for _ in range(500):
        letters = rng.choice(["abcdefghijklmnopqrstuvwxyz", "雨雪風花鳥月山川空海森林星光影道"])
        loop = "".join(rng.sample(letters, rng.randint(4, len(letters)))) * 3
        other = "".join(rng.choices("0123456789", k=2 * len(loop)))
        start = rng.randint(0, len(other))
        assert "looping" in failures(other[:start] + loop + other[start:], None, None)
