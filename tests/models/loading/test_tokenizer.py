"""Prompts are tokenised as the model was trained, and outputs end where it ends them."""

import json
import shutil

import pytest
import sentencepiece
import tokenizers

import langdims_jax as ld
from langdims_jax.models.loading.checkpoint import Checkpoint
from langdims_jax.models.loading.tokenizer import Tokenizer
from langdims_jax.runtime.generate.stops import StopStrings
from langdims_jax.store.cache import cache_folder
from tests.helpers import ENGLISH, FRENCH

QWEN3 = (
    "{{ messages[0].content }}"
    "{% if enable_thinking is defined and enable_thinking is false %}<think></think>{% endif %}"
)


@pytest.fixture
def folder(tiny_folder, tmp_path):
    return shutil.copytree(tiny_folder, tmp_path / "model")


def load(folder):
    return Tokenizer(Checkpoint(folder), is_decoder=True)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))


def as_sentencepiece(folder, kind):
    """A Llama that comes with only SentencePiece's own file."""
    (folder / "tokenizer.json").unlink()
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(ENGLISH + FRENCH),
            model_writer=file,
            model_type=kind,
            vocab_size=500,
            byte_fallback=True,
            normalization_rule_name="identity",
            minloglevel=2,
        )
    edit(folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizer")
    return sentencepiece.SentencePieceProcessor(file.name)


@pytest.mark.parametrize("kind", ["unigram", "bpe"])
def test_a_llama_is_tokenised_as_by_sentencepiece(folder, kind):
    oracle = as_sentencepiece(folder, kind)
    assert load(folder).encode(FRENCH) == oracle.encode(FRENCH, add_bos=True)


def test_a_byte_level_vocabulary_under_llamas_class_keeps_its_own_pipeline(folder, tiny):
    edit(folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizerFast")
    assert load(folder).encode(FRENCH) == tiny.encode(FRENCH)


@pytest.mark.parametrize(
    ("template", "stated", "has_bos"),
    [
        ("$A", {"add_bos_token": True}, True),
        ("$A", {"tokenizer_class": "LlamaTokenizer"}, True),
        ("<s> $A </s>", {}, True),
        ("$A </s>", {}, False),
        ("<s> $A", {"tokenizer_class": "LlamaTokenizer", "add_bos_token": False}, False),
    ],
)
def test_a_prompt_has_bos_if_the_model_wants_it_and_no_end(folder, tiny, template, stated, has_bos):
    pipeline = tokenizers.Tokenizer.from_file(path := str(folder / "tokenizer.json"))
    pipeline.post_processor = tokenizers.processors.TemplateProcessing(
        single=template, special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    pipeline.save(path)
    edit(folder / "tokenizer_config.json", **stated)
    assert load(folder).encode(["Hello"]) == [tiny.encode(["Hello"])[0][not has_bos :]]


@pytest.mark.parametrize("falls_back", [True, False])
def test_a_cut_inside_a_character_loses_only_that_character(folder, falls_back):
    if falls_back:
        as_sentencepiece(folder, "bpe")
    tokenizer = load(folder)
    tokens = tokenizer.encode(["中語가"])[0][-9:]
    found = [tokenizer.output_text(tokens[:n]) for n in range(10)]
    assert found == ["中語가"[: n // 3] for n in range(10)]
    assert tokenizer.output_text(tokens[:3] + tokens[4:]).strip("\ufffd")[::3] == "中가"


def test_the_tokenizers_end_token_and_the_templates_end_of_turn_count(folder):
    for name in ("config.json", "generation_config.json"):
        edit(folder / name, eos_token_id=9)
    assert load(folder).end_tokens == {9, 2}
    edit(folder / "tokenizer_config.json", eos_token="<unk>")
    turns = "{% for turn in messages %}{{ turn.content }}</s>\n{% endfor %}"
    (folder / "chat_template.jinja").write_text(turns)
    assert load(folder).end_tokens == {9, 0, 2}


@pytest.mark.parametrize(("stop", "length"), [("<unk>", 2), ("<unk>b", 3), ("ab", 3)])
def test_a_stop_string_may_hold_a_special_token(tiny, stop, length):
    tokens = [*tiny.tokenizer.encode(["xa"])[0], 0, *tiny.tokenizer.encode(["bc"])[0][1:]]
    stops, end = StopStrings(tiny.tokenizer, [stop]), 2 + length
    assert [stops.reached(tokens[:n]) for n in range(1, end + 1)] == [False] * (end - 1) + [True]
    assert stops.text(tokens[:end]) == ("x" if stop == "ab" else "xa")


@pytest.mark.parametrize("template", [QWEN3, "{{ messages[0].content }}<think>"])
def test_thinking_is_off_unless_it_is_asked_for(folder, template):
    (folder / "chat_template.jinja").write_text(template)
    tokenizer = load(folder)
    assert ["</think>" in tokenizer.as_chat("Hi", think) for think in (False, True)] == [
        True,
        False,
    ]


def test_an_output_repeats_an_opening_of_thought_that_the_template_wrote(folder):
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}<think>\n")
    model = ld.load_model(folder, dtype="float32", mesh=1)
    (output,) = ld.generate(model, "Hi", decoding=ld.Decoding(2), think=True)
    assert output.startswith("<think>")


@pytest.mark.parametrize("template", ["{{ raise_exception('No system turn') }}", "{% if %}"])
def test_a_template_that_fails_is_refused(folder, template):
    (folder / "chat_template.jinja").write_text(template)
    with pytest.raises(ld.InputError, match="chat template in .* fails"):
        load(folder).encode(["Hi"], chat=True)


def test_an_empty_cache_entry_is_made_again(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("LANGDIMS_CACHE", str(tmp_path / "cache"))
    before = load(folder).encode(["Hello"])
    (entry,) = cache_folder("tokenizers").iterdir()
    entry.write_bytes(b"")
    assert load(folder).encode(["Hello"]) == before and entry.stat().st_size
