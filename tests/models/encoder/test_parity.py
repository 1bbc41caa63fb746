import json
import shutil
import sys

import jax
import numpy as np
import pytest
import safetensors.torch
import tokenizers
import torch

import langdims_jax as ld
from langdims_jax.models import attention
from langdims_jax.models.loading.tokenized import TokenizedTexts
from langdims_jax.runtime.packed_batch import PADDING, pack_rows
from langdims_jax.runtime.states import embedding
from tests.encoders import EncoderOracle, make_encoder
from tests.helpers import ENGLISH, FRENCH, SAMPLE, make_tokenizer, relative_error

TAGS = {"bert": None, "xlm-roberta": None, "m2m_100": "fr", "nllb": "fra_Latn"}
TEXTS = [*FRENCH[:12], "a", " ".join(FRENCH)[:190]]  # several steps, and two lengths of row


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {kind: make_encoder(tmp_path_factory.mktemp(kind), kind) for kind in TAGS}


def load(folder, **options):
    return ld.load_encoder(folder, **{"dtype": "float32"} | options)


@pytest.mark.parametrize("kind", TAGS)
def test_states_and_means_match_transformers(kind, folders):
    model, oracle = load(folders[kind]), EncoderOracle(folders[kind])
    states = ld.hidden_states(model, TEXTS[-1], "French")
    assert abs(states - oracle.states(TEXTS[-1], TAGS[kind])[0]).max() < 1e-4 * abs(states).max()
    for final_norm in (False, True):
        expected = np.stack([oracle.mean(text, TAGS[kind], final_norm) for text in TEXTS], 1)
        found = ld.embed(model, TEXTS, "fra", ld.Pooling(final_norm))
        assert max(map(relative_error, found, expected, strict=True)) < 1e-5


@pytest.mark.parametrize(
    "name", ["google-bert/bert-base-multilingual-cased", "FacebookAI/xlm-roberta-base"]
)
def test_real_encoders_match_transformers(name):
    try:
        model = load(name)
    except ld.InputError as error:
        pytest.skip(f"needs the Hub: {error}")
    oracle = EncoderOracle(model.checkpoint.folder)
    texts = [FRENCH[0], (SAMPLE / "ja.txt").read_text("utf-8").splitlines()[1]]
    assert abs(ld.hidden_states(model, texts[0]) - oracle.states(texts[0])[0]).max() < 1e-4
    expected = np.stack([oracle.mean(text) for text in texts], 1)
    assert abs(ld.embed(model, texts) - expected).max() < 1e-4


def test_bfloat16_stays_close(folders):
    found, expected = (
        ld.embed(load(folders["bert"], dtype=x), TEXTS) for x in ("bfloat16", "float32")
    )
    assert 1e-4 < np.linalg.norm(found - expected) / np.linalg.norm(expected) < 0.02


def test_a_vector_is_the_same_in_any_batch_and_on_several_devices(folders, monkeypatch):
    model = load(folders["bert"])
    expected = ld.embed(model, TEXTS)
    assert abs(ld.embed(model, TEXTS[3:4]) - expected[:, 3:4]).max() < 1e-5
    monkeypatch.setattr(embedding, "BATCH", 5)
    split = load(folders["bert"], mesh=f"1x{min(2, jax.device_count())}")
    assert abs(ld.embed(split, TEXTS[::-1])[:, ::-1] - expected).max() < 1e-5


def test_fused_attention_gives_the_same_vectors(folders, monkeypatch, caplog):
    expected = ld.embed(load(folders["bert"]), TEXTS)
    if jax.default_backend() != "gpu":  # the library's other implementation stands in for cuDNN
        monkeypatch.setattr(attention, "_dense_kernel", lambda: "xla")
    checks = attention._works.cache_info().misses
    assert (
        relative_error(ld.embed(load(folders["bert"], dtype="bfloat16", mesh=1), TEXTS), expected)
        < 0.03
    )
    assert attention._works.cache_info().misses > checks and "plain XLA" not in caplog.text


def test_a_fused_attention_that_cannot_run_is_left_out(folders, monkeypatch, caplog):
    expected = ld.embed(load(folders["bert"]), TEXTS)
    monkeypatch.setattr(attention, "_dense_kernel", lambda: "missing")
    assert (
        relative_error(ld.embed(load(folders["bert"], dtype="bfloat16", mesh=1), TEXTS), expected)
        < 0.03
    )
    assert "cuDNN's attention cannot run here" in caplog.text


def test_a_decoder_is_pooled_without_its_bos(tiny, oracle):
    found = ld.embed(tiny, ENGLISH[:20])
    normed = ld.embed(tiny, ENGLISH[:20], pooling=ld.Pooling(final_norm=True))
    for row in (0, 19):
        states = oracle.states(oracle.tokenizer(ENGLISH[row]).input_ids)[:-1, 1:]
        assert max(map(relative_error, found[:, row], states.mean(1), strict=True)) < 1e-4
        last = oracle.model.model.norm(torch.tensor(states[-1])).detach().numpy()
        assert relative_error(normed[-1, row], last.mean(0)) < 1e-4


def test_the_first_token_of_a_decoder_without_bos_can_be_skipped(tiny_folder, tmp_path):
    tokenizer = make_tokenizer()
    tokenizer.backend_tokenizer.post_processor = tokenizers.processors.ByteLevel()
    tokenizer.save_pretrained(shutil.copytree(tiny_folder, tmp_path, dirs_exist_ok=True))
    model = ld.load_model(tmp_path, dtype="float32")
    states = ld.hidden_states(model, ENGLISH[0])
    for skip in (False, True):
        found = ld.embed(model, ENGLISH[:2], pooling=ld.Pooling(skip_first_token=skip))
        assert relative_error(found[:, 0], states[:, int(skip) :].mean(1)) < 1e-5


@pytest.mark.parametrize("seed", range(4))
def test_packing_keeps_each_sentence_whole_and_wastes_little(seed):
    lengths = np.random.default_rng(seed).lognormal(3.2 + seed / 4, 0.5, 1000).astype(int) + 1
    ids = [[owner] * length for owner, length in enumerate(lengths)]
    steps = list(pack_rows(TokenizedTexts.join(ids, ids, None), (128, 512)))
    rows = [row for step in steps for row in zip(*step, strict=True)]
    seen = []
    for tokens, positions, owners in rows:
        for owner in set(owners) - {PADDING}:
            assert positions[owners == owner].tolist() == list(range(lengths[owner]))
            assert (tokens[owners == owner] == owner).all()
            seen.append(owner)
    assert sorted(seen) == list(range(1000))
    assert sum(step.tokens.size for step in steps) < 1.06 * lengths.sum()


@pytest.mark.parametrize(
    ("kind", "lang", "tag"),
    [
        ("m2m_100", "zho_trad", "zh"),
        ("m2m_100", "nob", "no"),
        ("m2m_100", "tgl", "tl"),
        ("m2m_100", "nso", "ns"),
        ("nllb", "zho_simpl", "zho_Hans"),
        ("nllb", "zho_trad", "zho_Hant"),
        ("nllb", "Persian", "pes_Arab"),
        ("nllb", "prs", "prs_Arab"),
        ("nllb", "ara", "arb_Arab"),
        ("nllb", "ko", "kor_Hang"),
    ],
)
def test_language_tags(kind, lang, tag, folders):
    assert ld.EncoderModel(folders[kind]).tokenizer.tag(lang) == tag


@pytest.mark.parametrize(
    ("kind", "texts", "lang", "message"),
    [
        ("m2m_100", ["Bonjour"], "Maori", "no language tag for M.ori"),
        ("nllb", ["Bonjour"], None, "give `lang`"),
        ("bert", ["አማርኛ ቋንቋ ነው"] * 3, "am", "cannot read am: 100% of its tokens are unknown"),
        ("bert", ["a", "a" + " a" * 198], None, "Sentence 2.* 201 tokens.* 200"),
        ("xlm-roberta", ["a" * 196], None, "199 tokens.* 198"),
        ("bert", ["a", " "], None, "Sentence 2.* has no token"),
        ("bert", "one text", None, "list"),
    ],
)
def test_what_a_model_cannot_read_is_refused(kind, texts, lang, message, folders):
    with pytest.raises(ld.InputError, match=message):
        ld.embed(ld.EncoderModel(folders[kind]), texts, lang)


@pytest.mark.parametrize(
    "option", [{"is_decoder": True}, {"hidden_act": "swish"}, {"position_embedding_type": "rotary"}]
)
def test_options_that_are_not_implemented_are_refused(option, folders, tmp_path):
    config = json.loads((folders["bert"] / "config.json").read_text()) | option
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ld.InputError, match=next(iter(option))):
        ld.EncoderModel(tmp_path)


def as_pytorch(source, folder, change=lambda tensors: tensors, **options):
    shutil.copytree(source, folder, dirs_exist_ok=True, ignore=lambda *_: ["model.safetensors"])
    tensors = change(safetensors.torch.load_file(source / "model.safetensors"))
    torch.save(tensors, folder / "pytorch_model.bin", **options)
    return folder


def test_a_pytorch_file_gives_the_same_vectors(folders, tmp_path):
    def with_tied_copies(tensors):
        names = ("model.encoder.embed_tokens.weight", "lm_head.weight")
        buffers = {"model.encoder.embed_positions.weights": torch.zeros(202, 32)}
        return tensors | dict.fromkeys(names, tensors["model.shared.weight"]) | buffers

    as_pytorch(folders["m2m_100"], tmp_path, with_tied_copies)
    models = load(tmp_path), load(folders["m2m_100"])
    assert len({model.checkpoint.former_fingerprint for model in models}) == 1
    assert abs(np.subtract(*(ld.embed(model, TEXTS[:2], "fr") for model in models))).max() < 1e-4


def test_a_pytorch_file_runs_no_code(folders, tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    with pytest.raises(ld.InputError, match="more than weights"):
        load(as_pytorch(folders["bert"], tmp_path, lambda tensors: tensors | {"x": Trap()}))
    assert not (tmp_path / "ran").exists()


def test_a_pytorch_file_without_pytorch_names_the_extra(folders, tmp_path, monkeypatch):
    as_pytorch(folders["bert"], tmp_path)
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ld.InputError, match=r"\[pytorch\]"):
        ld.EncoderModel(tmp_path)


def test_a_pytorch_file_that_cannot_be_read_safely_is_named_as_such(folders, tmp_path):
    with pytest.raises(ld.InputError, match="before PyTorch 1.6"):
        load(as_pytorch(folders["bert"], tmp_path, _use_new_zipfile_serialization=False))
