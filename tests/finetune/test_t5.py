import jax
import numpy as np
import pytest
import torch
import transformers

import langdims_jax as ld
from langdims_jax.finetune.data.batches import Examples
from langdims_jax.finetune.data.pairs import Pair
from langdims_jax.finetune.optimiser import Optimiser
from langdims_jax.hardware.devices import make_mesh
from langdims_jax.hardware.mesh_shape import MeshShape
from langdims_jax.models.layers import Dropout
from langdims_jax.models.loading.weights import fill
from langdims_jax.models.t5.network import EMBEDDING, HEAD
from langdims_jax.models.t5.weights import Blueprint
from langdims_jax.runtime.translate.model import barred_tokens
from tests.helpers import ENGLISH, FRENCH, relative_error
from tests.t5s import T5Oracle, make_t5

PAIRS = list(map(Pair, ENGLISH, FRENCH, strict=True))


class Trainee:
    def __init__(self, name, pairs, dtype="float32", devices=1, **training):
        model, self.size = ld.TranslationModel(name, dtype), len(pairs)
        self.blueprint = Blueprint(model.config, HEAD in model.tensors.shapes)
        loaded = fill(self.blueprint.weights, model.tensors, np.dtype("f4"), model.mesh)
        how, mesh = (
            ld.Training(dropout=0, **training),
            make_mesh(MeshShape(1, min(devices, jax.device_count()))),
        )
        self.examples = Examples(pairs, model.tokenizer.pipeline, 512, model.config.start_token)
        self.optimiser = Optimiser(self.blueprint, how, 10, model.dtype, mesh, self.examples.tokens)
        self.weights = jax.device_get(self.blueprint.by_layer(loaded))

    def batch(self, indices):
        batch = self.examples.batch(np.array(indices), len(indices), self.optimiser.shape)
        return self.optimiser.put(batch)

    def gradients(self):
        batch = self.batch(range(self.size))
        loss, gradients = jax.jit(self.optimiser.gradients)(self.start().weights, batch, None)
        return float(loss), self.tensors(gradients, np.zeros_like(self.weights[EMBEDDING]))

    def start(self):
        return self.optimiser.start(self.weights)

    def tensors(self, arrays, embedding):
        return self.blueprint.tensors(self.optimiser.whole(arrays, embedding))


def assert_matches_transformers(name, pairs):
    ours, oracle = Trainee(name, pairs), T5Oracle(name)
    oracle.model.double()  # in float32, Flan-T5's own gradients are off by 2e-4
    order = np.argsort(
        [-len(oracle.tokenizer(pair.target).input_ids) for pair in pairs], stable=True
    )
    expected_loss, expected_logits = oracle.forward([pairs[n] for n in order])
    expected_loss.backward()

    hand = jax.tree.map(lambda x: x[0, 0], ours.batch(range(len(pairs))))
    forward = jax.jit(lambda weights, x: ours.blueprint.model(weights).packed(x.source, x.target))
    logits = np.asarray(forward(ours.weights, hand))[hand.shares > 0]
    assert relative_error(logits, expected_logits.detach().numpy()) < 1e-4
    loss, gradients = ours.gradients()
    assert loss == pytest.approx(expected_loss.item(), abs=1e-4)
    expected = {key: x.grad.numpy() for key, x in oracle.model.named_parameters()}
    assert gradients.keys() == expected.keys()
    assert max(relative_error(gradients[key], expected[key]) for key in expected) < 1e-4


def test_an_untied_mt5_matches_transformers(mt5):
    assert_matches_transformers(mt5, PAIRS[:5])


def test_the_first_t5_matches_transformers(tmp_path):
    assert_matches_transformers(
        make_t5(tmp_path, "t5", untied=False, num_decoder_layers=1), PAIRS[:3]
    )


def test_flan_t5_matches_transformers():
    try:
        model = ld.load_translator("google/flan-t5-small", dtype="float32")
    except ld.InputError as error:
        pytest.skip(f"needs the Hub: {error}")
    assert_matches_transformers(model.checkpoint.folder, PAIRS[:2])
    texts = [f"translate English to German: {text}" for text in ENGLISH[:3]]
    expected = T5Oracle(model.checkpoint.folder).translate(texts, max_new_tokens=30)
    assert ld.translate(model, texts, max_new_tokens=30) == expected


@pytest.mark.parametrize("decay", [0, 0.1])
def test_ten_steps_track_adamw(decay, mt5):
    options = {"learning_rate": 1e-3, "warmup_share": 0.2, "weight_decay": decay}
    ours, oracle = Trainee(mt5, PAIRS[:40], **options), T5Oracle(mt5)
    named, state = dict(oracle.model.named_parameters()), ours.start()
    before = {key: x.detach().numpy().copy() for key, x in named.items()}
    groups = [
        {"params": [x], "weight_decay": decay * ("norm" not in key and "bias" not in key)}
        for key, x in named.items()
    ]
    adamw = torch.optim.AdamW(groups, lr=1e-3)
    schedule = transformers.get_linear_schedule_with_warmup(adamw, 2, 10)
    for step in range(10):
        state, loss = ours.optimiser.step(state, ours.batch(range(4 * step, 4 * step + 4)), step)
        expected, _ = oracle.forward(PAIRS[4 * step : 4 * step + 4])
        expected.backward()
        torch.nn.utils.clip_grad_norm_(named.values(), 1.0)
        adamw.step(), schedule.step(), adamw.zero_grad()
        assert float(loss) == pytest.approx(expected.item(), abs=1e-4)
    for key, found in ours.tensors(state.weights, before[EMBEDDING].copy()).items():
        wanted = named[key].detach().numpy()
        assert np.linalg.norm(found - wanted) < 0.01 * np.linalg.norm(wanted - before[key])


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [({"devices": 4, "accumulate": 2}, 1e-4), ({"dtype": "bfloat16"}, 0.2)],
)
def test_gradients_do_not_depend_on_devices_parts_or_much_on_precision(options, tolerance, mt5):
    (loss, found), (expected_loss, expected) = (
        Trainee(mt5, PAIRS[:7], **each).gradients() for each in (options, {})
    )
    assert loss == pytest.approx(expected_loss, rel=tolerance / 10)
    assert all(x.dtype == np.float32 for x in found.values())
    assert max(relative_error(found[key], expected[key]) for key in expected) < tolerance


def test_dropout_keeps_the_mean_and_draws_anew():
    drop, ones = Dropout(0.1, jax.random.key(0)), np.ones((201, 99), np.float32)
    first, second = np.asarray(drop(ones)), np.asarray(drop(ones))
    assert ((first == 0).mean(), first.mean()) == pytest.approx((0.1, 1), abs=0.01)
    assert ((first == 0) & (second == 0)).mean() == pytest.approx(0.01, abs=0.003)


@pytest.mark.parametrize(("beams", "penalty"), [(1, 1.0), (3, 1.0), (4, 0.3)])
def test_search_matches_transformers(beams, penalty, mt5):
    model, texts = ld.load_translator(mt5, dtype="float32"), ENGLISH[:21]
    barred = np.flatnonzero(barred_tokens(model.tokenizer.pipeline, 256)).tolist()
    assert model.tokenizer.pipeline.token_to_id("<extra_id_0>") in barred and 255 in barred
    search = {"num_beams": beams, "length_penalty": penalty, "max_new_tokens": 40}
    expected = T5Oracle(mt5).translate(texts, suppress_tokens=barred, **search)
    assert len(set(map(len, expected))) > 3
    assert ld.translate(model, texts, batch_size=4, **search) == expected


def test_search_is_the_same_on_the_accelerators_sizes_and_when_preempted(
    mt5, use_sizes, limit_cache
):
    search = {"num_beams": 3, "max_new_tokens": 60}
    expected = ld.translate(
        ld.load_translator(mt5, dtype="float32", mesh=1), ENGLISH[:12], **search
    )
    use_sizes("gpu", encoder=(512,))
    preempted = limit_cache(model := ld.load_translator(mt5, dtype="float32", mesh=1), 400)
    assert ld.translate(model, ENGLISH[:12], **search) == expected and preempted


def test_what_cannot_be_translated_is_refused(mt5, tiny_folder):
    with pytest.raises(ld.InputError, match="must be T5"):
        ld.TranslationModel(tiny_folder)
    for text, message in {" ": "Text 2.* is empty", "x " * 600: "too long"}.items():
        with pytest.raises(ld.InputError, match=message):
            ld.translate(ld.TranslationModel(mt5), ["a", text])
