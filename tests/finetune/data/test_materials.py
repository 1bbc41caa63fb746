import random

import numpy as np
import pytest
import sacrebleu
import tokenizers

import langdims_jax as ld
from langdims_jax.finetune.data.batches import Examples
from langdims_jax.finetune.data.lexicon import Lexicon, commonest_words, read_lexicon
from langdims_jax.finetune.data.pairs import Pair, read_pairs, split_pairs
from langdims_jax.finetune.data.vocabulary import Vocabulary
from langdims_jax.finetune.evaluation import evaluate, nearest_pairs
from langdims_jax.metrics.translation import rouge
from tests.helpers import ENGLISH, FRENCH, SAMPLE

JAPANESE = (SAMPLE / "ja.txt").read_text("utf-8").splitlines()


def test_cleaning_counts_each_rule_in_a_language_without_a_code(tmp_path):
    rows = [
        "My notes",
        "Japanese;YOMITAN",
        "雨 が 降る;あみ  ふゆん",
        "犬/猫;いん",
        "空;",
        ";",
        "NA;null",
    ]
    (tmp_path / "pairs.csv").write_text("\n".join(rows), "utf-8")
    pairs, counts = read_pairs(str(tmp_path / "pairs.csv"), ["ja", "Yomitan"], None, True, "/")
    assert pairs == [("雨が降る", "あみ ふゆん"), ("NA", "null")]
    assert counts == {"read": 4, "dropped_empty": 1, "dropped_containing": 1, "spaces_removed": 1}


def test_alt_is_joined_by_id_and_split_by_article(tmp_path):
    (folder := tmp_path / "ALT-Parallel-Corpus").mkdir()
    (folder / "data_en.txt").write_text(
        "SNT.1.1\tOne\nSNT.1.2\tTwo\nSNT.2.1\tTest\nSNT.1.3\tThree\n"
    )
    (folder / "data_ja.txt").write_text(
        "SNT.1.3\t三\nSNT.1.2\t\nSNT.2.1\t試\nSNT.1.1\t一\n", "utf-8"
    )
    (tmp_path / "URL-train.txt").write_text("URL.1\thttp://example.org/1.html\n")
    pairs, counts = read_pairs(str(tmp_path), ["ja", "en"])
    assert (sorted(pairs), counts["dropped_empty"]) == ([("一", "One"), ("三", "Three")], 1)


@pytest.mark.parametrize("seed", range(5))
def test_a_split_is_8_1_1_and_shares_no_source(seed):
    rng = random.Random(seed)
    pairs = [
        Pair(rng.choice([str.upper, str.lower])(f"a{rng.randrange(4000)}"), str(n))
        for n in range(8000)
    ]
    splits = split_pairs(pairs, seed)
    assert list(map(len, splits)) == pytest.approx([6400, 800, 800], abs=150)
    sources = [{pair.source.lower() for pair in each} for each in splits]
    assert sum(map(len, sources)) == len(set.union(*sources))
    assert splits == split_pairs(pairs, seed) != split_pairs(pairs, seed + 1)


@pytest.fixture
def pipeline(mt5):
    pipeline = tokenizers.Tokenizer.from_str(ld.TranslationModel(mt5).tokenizer.pipeline.to_str())
    pipeline.normalizer = tokenizers.normalizers.NFKC()
    return pipeline


def test_new_tokens_lose_no_text_and_start_from_their_gloss(pipeline):
    texts, vocabulary, old = (
        ["ʔami tʰiida！ の", "thetʰiidas"],
        Vocabulary(pipeline),
        pipeline.get_vocab_size(),
    )
    vocabulary.add_task("<a2b>")
    vocabulary.spell_exactly(texts)
    vocabulary.add_characters(texts)
    vocabulary.add_words({"tʰiida": "the sun"})
    grown = vocabulary.pipeline()
    for text in texts:
        encoded = grown.encode(f"<a2b>{text}")
        assert encoded.ids[0] == old and "tʰiida" in encoded.tokens
        assert grown.decode(encoded.ids) == text
    assert grown.encode(ENGLISH[0]).ids == pipeline.encode(ENGLISH[0]).ids

    table = np.random.default_rng(0).normal(size=(256, 8)).astype("f4")
    resized = vocabulary.resize(table, 0)
    assert len(resized) == 256 and (resized[:old] == table[:old]).all()
    gloss = [x for x in pipeline.encode("the sun").ids[:-1] if pipeline.id_to_token(x) != "▁"]
    assert resized[grown.token_to_id("tʰiida")] == pytest.approx(table[gloss].mean(0))
    assert len(vocabulary.resize(table[:old], 0)) == len(vocabulary) > old


def test_a_trimmed_vocabulary_keeps_its_texts_and_spells_others(pipeline):
    vocabulary = Vocabulary(pipeline)
    vocabulary.add_task("<a2b>")
    vocabulary.trim(ENGLISH[:5])
    trimmed, rows = vocabulary.pipeline(), vocabulary.resize(np.arange(256.0)[:, None], 0)[:, 0]
    assert len(rows) == trimmed.get_vocab_size() < pipeline.get_vocab_size() / 2
    assert rows[trimmed.encode(ENGLISH[0]).ids].tolist() == pipeline.encode(ENGLISH[0]).ids
    assert trimmed.decode(trimmed.encode(f"<a2b>{FRENCH[9]}").ids) == FRENCH[9]


def test_truncation_is_counted_and_keeps_the_end_token(pipeline):
    examples = Examples([Pair("a", "x" * 30), Pair("a", "the")], pipeline, 8, 0)
    batch = examples.batch(np.arange(2), 2, (1, 1))
    assert examples.truncated() == {"source": 0, "target": 1}
    assert batch.labels[batch.shares > 0][[7, 9]].tolist() == [1, 1]
    assert batch.shares.sum() == pytest.approx(1)


def test_a_lexicon_accepts_several_words_and_whole_words_only(tmp_path):
    rows = ["fr\tEnglish\tpos", "chat; minet\tCat (animal)\tN", "chien\tdog, hound\tn", "va\tgo\tv"]
    (tmp_path / "words.tsv").write_text("\n".join(rows))
    lexicon = read_lexicon(tmp_path / "words.tsv", "en", "French", "pos=n")
    assert lexicon.words == {"cat": ["chat", "minet"], "dog": ["chien"], "hound": ["chien"]}
    assert lexicon.count_hits("The Cat, a dog, a catalogue", "Minet et chienne") == (1, 2)
    counts = lexicon.attested([Pair("a cat", "un minet")] * 2 + [Pair("hound", "chien")])
    assert commonest_words(counts, 5, "chien".__ne__) == {"minet": "cat"}
    assert lexicon.preferring(counts).substitute("Cat scat dog.") == "minet scat chien."
    assert Lexicon({"太陽": ["てぃーだ"], "太": ["x"]}).substitute("あの太陽が") == "あのてぃーだが"


@pytest.mark.parametrize(
    ("lang", "references", "tokenize"), [("fr", FRENCH, "13a"), ("ryu", JAPANESE, "char")]
)
def test_scores_are_sacrebleus(lang, references, tokenize):
    references, outputs = references[:20], [text[3:] + text[:5] for text in references[:20]]
    found = evaluate(
        list(map(Pair, ENGLISH[:20], references, strict=True)),
        {"model": outputs, "copy": references},
        lang,
        None,
    )
    scores = {name: x["value"] for name, x in found["scores"]["model"].items()}
    assert scores["bleu"] == pytest.approx(
        sacrebleu.corpus_bleu(outputs, [references], tokenize=tokenize).score
    )
    assert scores["chrf"] == pytest.approx(sacrebleu.corpus_chrf(outputs, [references]).score)
    made, wanted = (
        [" ".join(x) if tokenize == "char" else x for x in y] for y in (outputs, references)
    )
    assert scores["ter"] == pytest.approx(sacrebleu.corpus_ter(made, [wanted]).score)
    assert found["scores"]["copy"]["rouge2"]["low"] == pytest.approx(100)
    assert found["chrf_lead"]["copy"]["high"] < 0
    assert f"tok:{tokenize}" in found["signatures"][0]


def test_rouge_and_the_nearest_sentence():
    assert rouge("あいうえ", "いあうえお") == pytest.approx([8 / 9, 2 / 7, 6 / 9])
    assert rouge("", "あ") == [0, 0, 0]
    train = list(map(Pair, ENGLISH, FRENCH, strict=True))
    found = nearest_pairs(train, [ENGLISH[7][2:], ENGLISH[3] + "!"])
    assert [pair.target for pair, _ in found] == [FRENCH[7], FRENCH[3]]


@pytest.mark.parametrize("seed", range(20))
def test_no_training_source_is_held_out_once_the_corpus_grows(seed):
    rng, pairs = random.Random(seed), [Pair(f"source {n}", "x") for n in range(350)]
    rng.shuffle(pairs)
    size = 300 if seed < 3 else rng.randrange(10, 30)
    small, large = split_pairs(pairs[:size], seed), split_pairs(pairs[::-1], seed)
    assert all(small) and set(small.train) <= set(large.train)
    assert size < 300 or all(set(a) <= set(b) for a, b in zip(small, large, strict=True))


@pytest.mark.parametrize(
    ("term", "inside", "alone"),
    [
        ("कम", "कमाल", "बहुत कम है"),
        ("माल", "कमाल", "माल।"),
        ("கல", "கல்", "கல"),
        ("خواه", "می\u200cخواه", "خواه"),
        ("นา", "นา่", "ทำนาดี"),
    ],
)
def test_a_term_does_not_match_beside_a_combining_mark(term, inside, alone):
    lexicon = Lexicon({term: ["x"]})
    assert (lexicon.substitute(inside), lexicon.substitute(alone)) == (
        inside,
        alone.replace(term, "x"),
    )


def test_by_default_no_ordinary_sentence_is_cut_and_a_long_one_slows_only_its_batch(pipeline):
    pairs = [Pair("a", "the"), Pair("a", " ".join(FRENCH[:5]))]
    examples = Examples(pairs, pipeline, ld.Training().max_length, 0)
    assert examples.truncated() == {"source": 0, "target": 0} and examples.longest_target > 100
    lengths = [examples.batch(np.array([n]), 1, (1, 1)).target.cells.shape[-1] for n in (0, 1)]
    assert lengths == [64, examples.longest_target]
