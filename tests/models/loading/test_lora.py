import json
import shutil

import peft
import pytest
import torch

import langdims_jax as ld
from tests.helpers import ENGLISH, Oracle, make_checkpoint, relative_error

TOKENS = list(range(3, 60))
ENDS = ["embed_tokens", "lm_head"]
OPTIONS = {
    "usual": {},
    "patterns": {
        "target_modules": "all-linear",
        "use_rslora": True,
        "rank_pattern": {"up_proj": 2},
        "alpha_pattern": {r"layers\.1\..*": 3},
    },
    "dora": {
        "target_modules": ["o_proj", "down_proj"],
        "use_dora": True,
        "layers_to_transform": [1],
    },
    "saved": {"modules_to_save": [*ENDS, "norm"]},
    "ends": {"target_modules": ENDS},
    "tied_embedding": {"target_modules": ENDS[:1]},
    "tied_head": {"modules_to_save": ENDS[1:]},
    "biases": {"bias": "all"},
}


def make_adapter(base, folder, **options):
    oracle = Oracle(base)
    torch.manual_seed(0)
    oracle.model = peft.get_peft_model(oracle.model, peft.LoraConfig(r=4, lora_alpha=6, **options))
    for parameter in oracle.model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) * parameter.requires_grad
    oracle.model.save_pretrained(folder)
    return oracle


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", OPTIONS)
def test_a_merged_adapter_matches_peft(name, tiny_folder, oracle, tmp_path):
    own = {"tie_word_embeddings": name.startswith("tied"), "attention_bias": name == "biases"}
    base = make_checkpoint(tmp_path / "base", **own) if any(own.values()) else tiny_folder
    expected = make_adapter(base, tmp_path / "lora", **OPTIONS[name]).logits(TOKENS)
    found = ld.logits(ld.load_model(tmp_path / "lora", dtype="float32", mesh=1), TOKENS)
    assert (
        relative_error(found, expected)
        < 1e-4
        < relative_error(Oracle(base).logits(TOKENS), expected)
    )


@pytest.fixture(scope="module")
def adapter(tiny_folder, tmp_path_factory):
    make_adapter(tiny_folder, folder := tmp_path_factory.mktemp("lora"))
    return folder


def changed(adapter, folder, **options):
    path = shutil.copytree(adapter, folder / "changed") / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | options))
    return path.parent


def test_an_adapter_is_another_model_than_its_base(adapter, control, tmp_path):
    model = ld.LanguageModel(adapter, "float32", mesh=1)
    with pytest.raises(ld.InputError, match="allow_other_weights"):
        ld.generate(model, ENGLISH[0], control, "fr")
    stronger = ld.LanguageModel(changed(adapter, tmp_path, lora_alpha=12))
    assert stronger.checkpoint.fingerprint != model.checkpoint.fingerprint


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"peft_type": "IA3"}, "peft_type='IA3'"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"layer_replication": [[0, 2]]}, "layer_replication"),
        ({"trainable_token_indices": [1]}, "trainable_token_indices"),
        ({"base_model_name_or_path": None}, "base_model_name_or_path"),
        ({"base_model_name_or_path": "/no/such/folder"}, "needs its base model"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(options, cause, adapter, tmp_path):
    with pytest.raises(ld.InputError, match=cause):
        ld.LanguageModel(changed(adapter, tmp_path, **options))


@pytest.mark.parametrize("size", [{"hidden_size": 32}, {"num_hidden_layers": 2}])
def test_an_adapter_of_another_base_is_refused(size, adapter, tmp_path):
    base = str(make_checkpoint(tmp_path / "base", **size))
    with pytest.raises(ld.InputError, match="base model"):
        ld.load_model(changed(adapter, tmp_path, base_model_name_or_path=base))
