"""Small random checkpoints, and transformers as the oracle."""

import codecs
import contextlib
import re
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
from transformers.convert_slow_tokenizer import bytes_to_unicode

from langdims_jax.data.downloads import SAMPLE
from langdims_jax.steering.search.search import Search
from langdims_jax.steering.sweeps.results import COST_COLUMNS
from langdims_jax.store.generations import Output

SHARED = Path(__file__).parents[2] / "shared" / "data"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="needs ../shared/data")
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BYTES = {letter: byte for byte, letter in bytes_to_unicode().items()}
ENGLISH = (SAMPLE / "en.txt").read_text(encoding="utf-8").splitlines()
FRENCH = (SAMPLE / "fr.txt").read_text(encoding="utf-8").splitlines()


def make_tokenizer():
    """Byte-level BPE that adds BOS, pads with EOS, and has BOS in its chat template too."""
    pipeline = tokenizers.Tokenizer(tokenizers.models.BPE())
    pipeline.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    pipeline.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=512,
        special_tokens=["<unk>", "<s>", "</s>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    pipeline.train_from_iterator(ENGLISH + FRENCH, trainer)
    pipeline.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 1)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=pipeline,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",
        chat_template="{{ bos_token }}User: {{ messages[0].content }}{{ eos_token }}Bot:",
    )


@torch.no_grad()
def randomise_vectors(model):
    """Norms start as ones and biases as zeros, which would hide faults."""
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter += 0.2 * torch.randn_like(parameter)
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer += 0.2 * torch.randn_like(buffer)
    return model


def make_checkpoint(folder, family="llama", seed=0, dtype=torch.float32, **options):
    sizes = {
        "vocab_size": 512,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 1024,
        "initializer_range": 0.15,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "pad_token_id": 2,
    }
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(family, **sizes | options)
    model = transformers.AutoModelForCausalLM.from_config(config)
    randomise_vectors(model).to(dtype).save_pretrained(folder, max_shard_size="200KB")
    make_tokenizer().save_pretrained(folder)
    return folder


class Oracle:
    """With eager attention, since the fused kind leaves out Gemma 2's cap."""

    def __init__(self, name):
        self.model = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.float32, attn_implementation="eager"
        )
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    @torch.no_grad()
    def logits(self, tokens):
        return self.model(torch.tensor([tokens])).logits[0].numpy()

    def _at_layer(self, layer):
        body = self.model.model
        return body.layers[layer - 1] if layer else body.embed_tokens

    def states(self, tokens):
        """The residual stream at each layer, and last the input of the last MLP's norm."""
        states, layers = {}, self.model.model.layers
        with contextlib.ExitStack() as hooks:
            for n in range(len(layers) + 1):
                hook = lambda _, x, y, n=n: states.update({n: y[0]})  # noqa: E731
                hooks.enter_context(self._at_layer(n).register_forward_hook(hook))
            if norm := getattr(layers[-1], "post_attention_layernorm", None):
                hook = lambda _, x: states.update({len(layers) + 1: x[0][0]})  # noqa: E731
                hooks.enter_context(norm.register_forward_pre_hook(hook))
            self.logits(tokens)
        return torch.stack([states[n] for n in sorted(states)]).double().numpy()

    def generate(self, prompt, language=None, positions="both", **options):
        """Greedy text, with the overwrite of a `LanguageControl` done by a hook."""

        def hook(module, inputs, hidden):
            is_prompt = hidden.shape[1] > 1
            if positions in ("both", "prompt" if is_prompt else "output"):
                written = language.alpha * torch.tensor(language.values)
                hidden[:, int(is_prompt) :, language.indices.tolist()] = written

        tokens = self.tokenizer(prompt, return_tensors="pt")
        with contextlib.ExitStack() as hooks:
            if language:
                hooks.enter_context(self._at_layer(language.layer).register_forward_hook(hook))
            output = self.model.generate(**tokens, do_sample=False, **options)
        new = output[0, tokens.input_ids.shape[1] :]
        return self.text(new)

    def text(self, tokens):
        """Without the first bytes of a last character."""
        text = self.tokenizer.decode(tokens, skip_special_tokens=True)
        pieces = "".join(self.tokenizer.convert_ids_to_tokens(tokens[-3:]))
        ending = bytes(BYTES.get(letter, 0) for letter in pieces)
        is_cut = codecs.utf_8_decode(ending, "replace", False)[1] < len(ending)
        return text[:-1] if is_cut else text


def code_blocks(page, language):
    """The examples of a page of the manual, as one text."""
    text = (Path(__file__).parents[1] / page).read_text("utf-8")
    return "\n".join(re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL))


def relative_error(found, expected):
    return abs(found - expected).max() / abs(expected).max()


def disguised(texts):
    """A language that no identifier knows."""
    return [text.lower().translate(str.maketrans("aeioustnl", "ueaiokpmw")) for text in texts]


def script_outputs(monkeypatch, script):
    """A search scores `script(trial)` in place of what the model wrote."""
    row = Search._row

    def scripted(search, split, trial):
        return row(search, split, trial._replace(output=Output(script(trial)), rambles=False))

    monkeypatch.setattr(Search, "_row", scripted)


MODULES = {
    "query": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "attention_out": "self_attn.o_proj",
    "gate": "mlp.gate_proj",
    "up": "mlp.up_proj",
    "down": "mlp.down_proj",
    "activation": "mlp.act_fn",
}


@contextlib.contextmanager
def hooked(oracle, *changes):
    """Each is (site, layer, positions, function of a tensor), for one pass over a whole text."""

    def apply(positions, change, states):
        states[0, positions] = change(states[0, positions].clone())

    with contextlib.ExitStack() as hooks:
        for site, layer, *how in changes:
            module = oracle._at_layer(layer)
            if site == "pre_mlp":
                add = module.post_attention_layernorm.register_forward_pre_hook
            else:
                add = module.get_submodule(MODULES.get(site, "")).register_forward_hook
            hook = lambda _, x, y=None, how=how: apply(*how, x[0] if y is None else y)  # noqa: E731
            hooks.enter_context(add(hook))
        yield


def assert_same_results(first, second):
    """Rows of results.csv. The costs are sums of floats, and all else is exact."""
    assert len(first) == len(second) > 0
    for own, other in zip(first, second, strict=True):
        costs = {x: pytest.approx(float(other[x]), 1e-3) for x in COST_COLUMNS if other[x]}
        assert own | {name: float(own[name]) for name in costs} == other | costs
