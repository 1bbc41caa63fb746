"""Each network as a plain Flax module, against transformers and under JAX's transformations."""

import jax
import numpy as np
import pytest
import torch
import transformers

import langdims_jax as ld
from tests.encoders import make_encoder
from tests.helpers import make_checkpoint, relative_error
from tests.t5s import make_t5

TOKENS = np.random.default_rng(0).integers(5, 200, (3, 9))
MASK = np.arange(9) < np.array([[9], [4], [7]])


def decoder(folder, mask, **options):
    make_checkpoint(folder, head_dim=16, **options)
    peer = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    positions = (mask.cumsum(1) - 1).clamp(0)
    found = peer(torch.tensor(TOKENS), mask, positions).logits
    return ld.load_model(folder, dtype="float32", mesh=1).decoder, (), peer, found


def windowed_decoder(folder, mask):
    return decoder(folder, mask, family="gemma2", sliding_window=3, attn_logit_softcapping=2.0)


def encoder(folder, mask):
    peer = transformers.AutoModel.from_pretrained(make_encoder(folder, "bert"))
    found = peer(torch.tensor(TOKENS), mask).last_hidden_state
    return ld.load_encoder(folder, dtype="float32", mesh=1).encoder, (), peer, found


def t5(folder, mask):
    peer = transformers.AutoModelForSeq2SeqLM.from_pretrained(make_t5(folder, "t5", untied=False))
    found = peer(torch.tensor(TOKENS), mask, torch.tensor(TOKENS // 2)).logits
    return ld.load_translator(folder, dtype="float32", mesh=1).t5, (TOKENS // 2,), peer, found


@pytest.mark.parametrize(
    ("build", "mask"),
    [(decoder, MASK[:, ::-1]), (windowed_decoder, MASK), (encoder, MASK), (t5, MASK)],
)
def test_outputs_and_gradients_are_transformers_under_jit_and_vmap(build, mask, tmp_path):
    network, rest, peer, expected = build(tmp_path, torch.tensor(mask.astype(int)))
    weights = np.random.default_rng(1).normal(size=expected.shape).astype("f4") * mask[..., None]
    (expected * torch.tensor(weights)).sum().backward()

    def loss(network):
        by_row = jax.vmap(network)(TOKENS, *rest, mask)
        return (by_row * weights).sum(), (by_row, network(TOKENS, *rest, mask))

    gradient, outputs = jax.jit(jax.grad(loss, has_aux=True))(network)
    for found in outputs:
        assert relative_error(np.asarray(found)[mask], expected.detach().numpy()[mask]) < 1e-4
    table = gradient.embeddings.words if build is encoder else gradient.ends.embedding
    wanted = peer.get_input_embeddings().weight.grad.numpy()
    assert relative_error(np.asarray(table[...]), wanted) < 1e-3
