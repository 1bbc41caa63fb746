import json
import shutil
import unittest.mock

import huggingface_hub
import pytest
import safetensors.torch
import torch

import langdims_jax as ld
from langdims_jax.models.loading.checkpoint import Checkpoint
from langdims_jax.models.loading.tensors import read_safetensors
from langdims_jax.models.loading.tokenizer import Tokenizer
from tests.helpers import Oracle, make_checkpoint, relative_error


@pytest.fixture
def folder(tiny_folder, tmp_path):
    return shutil.copytree(tiny_folder, tmp_path / "model")


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}}, "dynamic"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "dynamic"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"use_sliding_window": True, "max_window_layers": 2}, "use_sliding_window"),
        ({"layer_types": ["sliding_attention"] * 4}, "layer_types"),
        ({"is_causal": False}, "is_causal"),
        ({"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"attention_softcap": 30}, "attention_softcap"),
        ({"intermediate_size": 128}, r"down_proj.weight: expected \(64, 128\), found \(64, 96\)"),
        ({"num_hidden_layers": 3}, "layers.3.input_layernorm.weight: expected none"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(folder, changes, named):
    edit_config(folder, **changes)
    with pytest.raises(ld.InputError, match=named):
        ld.load_model(folder)


def test_a_cut_shard_is_named(folder):
    shard = sorted(folder.glob("*.safetensors"))[1]
    shard.write_bytes(shard.read_bytes()[:-100])
    with pytest.raises(ld.InputError, match=shard.name):
        ld.load_model(folder)


def test_an_empty_pytorch_file_is_named(folder):
    for path in folder.glob("model*"):
        path.unlink()
    (folder / "pytorch_model.bin").write_bytes(b"")
    with pytest.raises(ld.InputError, match="pytorch_model.bin is missing or damaged"):
        ld.load_model(folder)


@pytest.mark.parametrize(
    ("error", "message"), [("GatedRepoError", "is gated"), ("RepositoryNotFoundError", "neither")]
)
def test_hub_refusals_name_the_cause(monkeypatch, error, message):
    def download(*arguments, **options):
        response = unittest.mock.Mock(headers={})
        raise getattr(huggingface_hub.errors, error)("401", response=response)

    monkeypatch.setattr(huggingface_hub, "model_info", download)
    with pytest.raises(ld.InputError, match=f"some/model.*{message}"):
        ld.load_model("some/model")


def test_bos_is_added_once_with_and_without_a_chat_template(tiny, oracle):
    (plain,), (chat,) = tiny.encode(["Hello"]), tiny.encode(["Hello"], chat=True)
    assert plain == oracle.tokenizer("Hello").input_ids
    assert tiny.tokenizer.decode(chat, keep_special=True) == "<s>User: Hello</s>Bot:"
    assert plain.count(1) == chat.count(1) == 1
    assert tiny.encode(["<s>Hello"]) == [plain]


def test_a_changed_tokenizer_is_not_read_from_the_cache(folder):
    before = Tokenizer(Checkpoint(folder)).encode(["the weather"])
    path = folder / "tokenizer.json"
    content = json.loads(path.read_text(encoding="utf-8"))
    content["model"]["merges"] = []
    path.write_text(json.dumps(content))
    assert len(Tokenizer(Checkpoint(folder)).encode(["the weather"])[0]) == 12 > len(before[0])


def test_mapped_tensors_equal_the_librarys(tmp_path):
    kinds = enumerate([torch.bfloat16, torch.float32, torch.float16] * 2)
    tensors = {f"t{n}": torch.randn(n + 1, 3).to(dtype) for n, dtype in kinds}
    safetensors.torch.save_file(tensors, tmp_path / "weights")
    files = read_safetensors([tmp_path / "weights"])
    assert {name: files.read(name).tolist() for name in files.shapes} == {
        name: tensor.tolist() for name, tensor in tensors.items()
    }


def test_options_that_change_no_arithmetic_are_ignored(folder, tiny):
    harmless = {"model_name": "x", "auto_map": {"AutoModel": "a.B"}, "num_beams": 4, "author": "x"}
    harmless |= {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}
    harmless |= {"repetition_penalty": 1.1, "cache_implementation": "static", "hidden_act": "swish"}
    harmless |= {"use_flash_attn": True, "attention_probs_dropout_prob": 0.1, "use_mrope": False}
    edit_config(folder, **harmless, use_sliding_window=True, max_window_layers=4)
    assert ld.LanguageModel(folder).config == tiny.config


@pytest.mark.parametrize("tied", [False, True])
def test_a_decoder_that_was_saved_without_its_head_gives_vectors(tmp_path, tied):
    make_checkpoint(whole := tmp_path / "whole", "qwen3", head_dim=16, tie_word_embeddings=tied)
    oracle = Oracle(whole)
    oracle.model.model.save_pretrained(tmp_path), oracle.tokenizer.save_pretrained(tmp_path)
    model = ld.load_model(tmp_path, dtype="float32", mesh=1)
    expected = oracle.states(oracle.tokenizer("Hello there").input_ids)[:-1, 1:].mean(1)
    assert relative_error(ld.embed(model, ["Hello there"])[:, 0], expected) < 1e-4
    if not tied:
        with pytest.raises(ld.InputError, match="no lm_head"):
            ld.generate(model, "Hi")
