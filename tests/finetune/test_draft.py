"""The draft, on an invented sister language of English: e becomes i, and some words differ."""

import json
import math
import random
import re
import shutil

import numpy as np
import openpyxl
import pytest
import sacrebleu

import langdims_jax as ld
from langdims_jax.finetune.data.lexicon import Lexicon
from langdims_jax.finetune.data.pairs import Pair, read_pairs
from langdims_jax.finetune.data.vocabulary import Vocabulary
from langdims_jax.finetune.draft import learning
from langdims_jax.finetune.draft.alignment import Guess, Problem, align
from langdims_jax.finetune.draft.dictionary import Dictionary
from langdims_jax.finetune.draft.ngrams import EDGE, CharacterModel
from langdims_jax.finetune.draft.words import split_words
from langdims_jax.finetune.translator.choice import fit_confidence
from langdims_jax.metrics.scores import character_counts
from tests.helpers import ENGLISH
from tests.studies import write_table

GRAMMAR = {"the": "ku", "is": "ya", "a": "wan"}  # which only the pairs teach


def word_in_sister(word):
    is_native = len(word) == 5
    return GRAMMAR.get(word) or (word[::-1] if is_native else word.replace("e", "i"))


def sister(text):
    return re.sub(r"\w+", lambda found: word_in_sister(found[0]), text)


SOURCES = [" ".join(text.lower().split()[:6]) for text in ENGLISH]
PAIRS = [Pair(source, sister(source)) for source in SOURCES]
WORDS = sorted({word for source in SOURCES for word in re.findall(r"\w{3,}", source)} - {*GRAMMAR})
ENTRIES = {x: [word_in_sister(x)] for n, x in enumerate(WORDS) if len(x) == 5 or n % 2}


def chrf(texts, pairs):
    return sacrebleu.corpus_chrf(texts, [[pair.target for pair in pairs]]).score


@pytest.fixture(scope="module")
def drafter():
    return learning.learn_drafter(PAIRS[:50], ENTRIES)


def test_the_draft_learns_grammar_and_sounds_that_the_gloss_lacks(drafter):
    test = PAIRS[50:]
    drafts = [drafter.drafts(pair.source)[0].text for pair in test]
    assert chrf(drafts, test) > 90 > chrf([drafter.gloss(pair.source) for pair in test], test)
    assert drafter.drafts("The vendetta is 42.")[0].text.endswith(" vinditta ya 42.")


def test_a_training_source_is_drafted_as_if_it_were_new():
    odd = [Pair("zebra", "qqq"), Pair("Zebra!", "qqq!")]
    drafter = learning.learn_drafter([*PAIRS[:20], *odd * 3], ENTRIES)
    [stranger] = learning.unfamiliar(drafter, ["zebra"])
    assert [x.drafts("zebra")[0].text == "qqq" for x in (drafter, stranger)] == [True, False]


def test_any_text_gets_a_draft(drafter):
    rng = random.Random(0)
    for _ in range(50):
        text = "".join(rng.choices("ae ^$|.雨の😀\u0301\0İß", k=rng.randint(0, 12)))
        assert drafter.drafts(text) and isinstance(drafter.gloss(text), str)


@pytest.mark.parametrize(
    ("entries", "text", "japanese", "found"),
    [
        ({"書く": ["かちゅん"]}, "手紙を書いた", True, "かちゅん"),
        ({"[下手]賄賂": ["しちゃでぃー"]}, "賄賂だ", True, "しちゃでぃー"),
        ({"ventana": ["janela"]}, "Las ventanas", False, "janela"),
        ({"ice cream": ["helado"], "ice": ["hielo"]}, "Ice cream", False, "helado"),
        ({"太阳": ["sun"]}, "那个太阳", False, "sun"),
    ],
)
def test_a_term_is_found_in_other_forms(entries, text, japanese, found):
    [match] = Dictionary(entries, japanese).gloss(split_words(text, japanese))
    assert match.words == [found]


def test_links_cover_both_sides_in_order():
    rng, problems = random.Random(0), []
    for _ in range(40):
        words, target = rng.choices("abc", k=rng.randint(1, 5)), "".join(rng.choices("abx", k=5))
        guesses = [Guess(n, n + 1, [word]) for n, word in enumerate(words)]
        problems.append(Problem(words, guesses, target, [(n, n + 1) for n in range(5)]))
    for problem, links in zip(problems, align(problems, 3), strict=True):
        pieces = [problem.target[x.first : x.last] for x in links]
        if len(problem.words) == 1:  # it would need five characters
            assert not links
        else:
            assert ("".join(pieces), len(pieces)) == (problem.target, len(problem.words))


def test_the_language_models_chances_sum_to_one():
    model, letters = CharacterModel(SOURCES, 4), {*"".join(SOURCES), EDGE, "\N{SNOWMAN}"}
    for state in (model.start, "the", "zzq"):
        assert sum(math.exp(model.extend(state, x)[0]) for x in letters) == pytest.approx(1)


def test_the_tuning_gradient_is_that_of_its_loss():
    rng, size = np.random.default_rng(0), len(learning.WEIGHTS)
    counts = np.array([[character_counts(x, y) for x in SOURCES[:4]] for y in SOURCES[:6]])
    arguments = rng.normal(size=(6, 4, size)) / 4, counts, np.ones((6, 4), bool)
    weights, direction = rng.normal(size=(2, size))
    ends = [learning._risk(weights + x * direction, *arguments)[0] for x in (1e-5, -1e-5)]
    slope = learning._risk(weights, *arguments)[1] @ direction
    assert slope == pytest.approx((ends[0] - ends[1]) / 2e-5, rel=1e-2)


def test_no_entry_carries_a_held_out_sentence():
    words = {
        "good night": ["a"],
        "say good night to": ["b"],
        "go": ["c"],
        "going": ["d", "Buenas noches"],
    }
    held_out = [Pair("Good night!", "¡Buenas noches!"), Pair("Go.", "Ve.")]
    assert Lexicon(words).without(held_out).words == {"going": ["d"]}


def test_a_new_character_starts_as_an_unused_word(mt5):
    pipeline = ld.TranslationModel(mt5).tokenizer.pipeline
    vocabulary, table = Vocabulary(pipeline), np.arange(256.0)[:, None]
    vocabulary.add_characters(["雨雪"])
    vocabulary.borrow_rows(ENGLISH[:5])
    rows = vocabulary.resize(table, 0)[[vocabulary.pipeline().token_to_id(x) for x in "雨雪"], 0]
    used = {token for text in ENGLISH[:5] for token in pipeline.encode(text).ids}
    assert len(set(rows)) == 2 and set(rows) <= set(range(256)) - used


def test_confidence_rises_with_sureness():
    assert fit_confidence([0, 1, 2], [10, 30, 50]) == pytest.approx([20, 10])
    assert fit_confidence([0, 1, 2], [50, 30, 10])[0] > 0
    assert fit_confidence([1], [40]) == [0, 40]


def test_a_run_gives_its_best_text_and_a_sheet_that_trains_again(
    cli, refused, mt5, tmp_path, caplog
):
    for name, rows in {"pairs": PAIRS[:70], "test": PAIRS[60:]}.items():
        write_table(tmp_path / f"{name}.csv", [("en", "My Tongue"), *rows])
    leak = PAIRS[-1].source, "leak"
    write_table(
        tmp_path / "words.csv", [("en", "my tongue"), leak, *((x, *y) for x, y in ENTRIES.items())]
    )
    command = ["finetune", f"--model={mt5}", "--dtype=float32", "--source=en", "--target=my tongue"]
    command += [f"--corpus={tmp_path / 'pairs.csv'}", f"--test_corpus={tmp_path / 'test.csv'}"]
    command += [
        f"--lexicon={tmp_path / 'words.csv'}",
        "--max_length=8",
        "--max_epochs=1",
        "--mesh=1x1",
    ]
    result, run = cli(*command, f"--out={tmp_path / 'run'}"), tmp_path / "run"
    scores = {name: each["chrf"]["value"] for name, each in result["scores"].items()}
    assert result["n"] == len(PAIRS[60:]) and result["system"] == "draft"
    assert result["data"]["train"] + result["data"]["validation"] <= 60
    assert scores["model"] == scores["draft"] > scores["gloss"] > scores["network"]
    assert "beats its strongest baseline, the word-by-word gloss" in result["verdict"][0]
    assert result["verdict"][0] in (run / "report.html").read_text("utf-8")
    assert '"leak"' not in (run / "model/preparation.json").read_text("utf-8")
    assert cli(*command, f"--out={run}")["scores"] == result["scores"]

    model, sources = ld.load_translator(run / "model", dtype="float32"), SOURCES[60:]
    assert chrf(ld.translate(model, sources), PAIRS[60:]) == pytest.approx(scores["model"])
    stored = [json.loads(x)["output"] for x in (run / "test.jsonl").read_bytes().splitlines()]
    assert ld.translate(model, sources[:3], system="network") == stored[:3]

    texts, sheet = [*sources[:3], "=1+1 \x07"], tmp_path / "Check.XLSX"
    translate = ["translate", f"--model={run / 'model'}", *(f"--prompt={x}" for x in texts)]
    cli(*translate, "--dtype=float32", f"--out={sheet}")
    assert "exists already" in refused(*translate, f"--out={sheet}")
    assert "this model has network, draft" in refused(*translate, "--system=best")
    book = openpyxl.load_workbook(shutil.copy(sheet, tmp_path / "copy.xlsx"))
    header, *rows = book.active.values
    assert header[:4] == ("en", "my tongue", "alternatives", "confidence")
    assert all(row[2] and 0 <= row[3] <= 100 and Pair(*row[5:]) in PAIRS[:60] for row in rows[:3])
    assert any("→" in (row[4] or "") for row in rows) and book.active["A5"].data_type == "s"
    book.active["B2"] = "corrected"
    book.save(tmp_path / "copy.xlsx")
    pairs, _ = read_pairs(str(tmp_path / "copy.xlsx"), ["en", "my tongue"])
    assert ([x.source for x in pairs], pairs[0].target) == (texts, "corrected")

    choice = json.loads((run / "model/choice.json").read_bytes()) | {"lost_to": ["nearest"]}
    (run / "model/choice.json").write_text(json.dumps(choice))
    ld.translate(model, "the end")
    assert "scored below the nearest training sentence" in caplog.text
