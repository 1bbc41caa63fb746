"""Every method against a plain NumPy or scikit-learn computation and PyTorch hooks."""

import contextlib
import dataclasses

import jax
import numpy as np
import pytest
import sklearn
import torch
from sklearn.metrics import average_precision_score

import langdims_jax as ld
from langdims_jax.models.sites import Site
from langdims_jax.steering.measure.neurons import precision_and_median
from tests.helpers import ENGLISH, FRENCH, Oracle, make_checkpoint

CORPUS = {lang: ld.read_corpus("sample", [lang])[lang][:40] for lang in ("en", "fr", "de", "ja")}
PROMPTS = [ld.fill_template("plain", sentence) for sentence in ENGLISH[60:63]]
DECODING = ld.Decoding(max_new_tokens=10)
MODULES = {
    Site.QUERY: "self_attn.q_proj",
    Site.KEY: "self_attn.k_proj",
    Site.VALUE: "self_attn.v_proj",
    Site.ATTENTION_OUT: "self_attn.o_proj",
    Site.GATE: "mlp.gate_proj",
    Site.UP: "mlp.up_proj",
    Site.DOWN: "mlp.down_proj",
    Site.ACTIVATION: "mlp.act_fn",
    Site.RESIDUAL: "",
}


@contextlib.contextmanager
def hooked(oracle, places, hook):
    """Calls hook(site, layer, output) at each place; it may change the output in place."""
    with contextlib.ExitStack() as stack:
        for site, layer in places:
            module = oracle.model.model.layers[layer - 1].get_submodule(MODULES[site])
            call = lambda _, x, y, place=(site, layer): hook(*place, y[0])  # noqa: E731
            stack.enter_context(module.register_forward_hook(call))
        yield


def activations(oracle, sentences, sites):
    """Each neuron's (site, layer, index), and each sentence's (tokens, neurons) in float64."""
    places, seen, rows = [(site, layer) for layer in range(1, 5) for site in sites], {}, []
    with hooked(oracle, places, lambda site, layer, y: seen.update({(site, layer): y.clone()})):
        for tokens in oracle.tokenizer(sentences).input_ids:
            oracle.logits(tokens)
            rows.append(torch.cat([seen[place] for place in places], 1).double().numpy())
    return [(*place, n) for place in places for n in range(seen[place].shape[1])], rows


def as_dict(language):
    entries = zip(language.places.tolist(), language.indices, language.values, strict=True)
    return {(*place, index): value for place, index, value in entries}


def generate_with_fixed_neurons(oracle, wanted):
    def fix(site, layer, y):
        for (*place, index), value in wanted.items():
            if tuple(place) == (site, layer):
                y[:, index] = value

    with hooked(oracle, {key[:2] for key in wanted}, fix):
        return [oracle.generate(prompt, max_new_tokens=10) for prompt in PROMPTS]


def mean_states(oracle, sentences, start=1):
    tokens = oracle.tokenizer(sentences).input_ids
    return np.mean([oracle.states(each)[:, start:].mean(1) for each in tokens], axis=0)


@pytest.mark.parametrize("count", [1, 6, 7])
def test_average_precision_and_median_match_scikit_learn_with_ties(count):
    scores = np.random.default_rng(count).integers(-3, 4, (40, 25)).astype(np.float32)
    precision, median = precision_and_median(scores[:count], scores[count:])
    expected = [average_precision_score(np.arange(40) < count, unit) for unit in scores.T]
    np.testing.assert_allclose(precision, expected, rtol=1e-5)
    np.testing.assert_array_equal(median, np.median(scores[:count], axis=0))


@pytest.mark.parametrize(
    ("family", "layers_per_call", "devices"), [("llama", 1, 2), ("cohere", 2, 1), ("qwen3", 4, 1)]
)
def test_kojima_matches_scikit_learn(tmp_path, use_sizes, family, layers_per_call, devices):
    use_sizes(layers_per_call=layers_per_call)
    options = {"head_dim": 16} if family == "qwen3" else {}
    oracle = Oracle(make_checkpoint(tmp_path, family, **options))
    names, rows = activations(oracle, sum(CORPUS.values(), []), list(MODULES)[:7])
    means, is_french = np.stack([row.mean(0) for row in rows]), np.repeat(list(CORPUS), 40) == "fr"
    labels = np.broadcast_to(is_french[:, None], means.shape)
    with sklearn.config_context(assume_finite=True, skip_parameter_validation=True):
        order = np.argsort(-average_precision_score(labels, means, average=None))
    chosen = [*order[:25], *order[-25:]]
    expected = {names[n]: np.median(means[is_french, n]) for n in chosen}

    model = ld.load_model(tmp_path, dtype="float32", mesh=f"1x{min(devices, jax.device_count())}")
    control = ld.find_control(model, CORPUS, "fr", ld.Recipe("kojima", k=25, alpha=1))
    assert as_dict(control["fr"]) == pytest.approx(expected, abs=1e-4)
    texts = generate_with_fixed_neurons(oracle, expected)
    assert ld.generate(model, PROMPTS, control, decoding=DECODING) == texts
    assert texts != generate_with_fixed_neurons(oracle, {})


@pytest.mark.parametrize("method", ["lape", "lape_zero"])
def test_lape_matches_numpy(tiny, oracle, method, tmp_path):
    measured = {lang: activations(oracle, CORPUS[lang], [Site.ACTIVATION]) for lang in CORPUS}
    tokens = {lang: np.concatenate(rows) for lang, (_, rows) in measured.items()}
    firing = np.stack([(each > 0).mean(0) for each in tokens.values()], axis=1)
    bar, shares = np.percentile(firing, 95), firing / firing.sum(1, keepdims=True)
    entropy = np.where(firing.max(1) > bar, -(shares * np.log(shares + 1e-30)).sum(1), np.inf)
    recipe = ld.Recipe(method, k=30, alpha=1 if method == "lape" else None)
    ld.find_control(tiny, CORPUS, ["fr", "ja"], recipe).save(tmp_path / "control")
    control = ld.load_control(tmp_path / "control")
    for lang in ("fr", "ja"):
        own = [n for n in np.argsort(entropy)[:30] if firing[n, list(CORPUS).index(lang)] > bar]
        values = tokens[lang].mean(0) * (method == "lape")
        expected = {measured[lang][0][n]: values[n] for n in own}
        assert expected and as_dict(control[lang]) == pytest.approx(expected, abs=1e-4)
        texts = generate_with_fixed_neurons(oracle, expected)
        assert ld.generate(tiny, PROMPTS, control, lang, DECODING) == texts


@pytest.mark.parametrize(
    ("recipe", "layers"),
    [
        (ld.Recipe("diffmean", layer=2, alpha=3), [2]),
        (ld.Recipe("recover", alpha=3), [1, 2, 3, 4]),
    ],
)
def test_differences_of_means_match_hooks(tiny, oracle, recipe, layers):
    shifts = 3 * torch.tensor(mean_states(oracle, CORPUS["fr"]) - mean_states(oracle, CORPUS["en"]))

    def shift(site, layer, y):
        edited = y[1:] if len(y) > 1 else y
        norms = edited.norm(dim=1, keepdim=True)
        edited += shifts[layer]
        if recipe.method == "recover":
            edited *= norms / edited.norm(dim=1, keepdim=True)

    with hooked(oracle, [(Site.RESIDUAL, layer) for layer in layers], shift):
        expected = [oracle.generate(prompt, max_new_tokens=10) for prompt in PROMPTS]
    control = ld.find_control(tiny, CORPUS, "fr", recipe)
    assert ld.generate(tiny, PROMPTS, control, decoding=DECODING) == expected
    assert expected != ld.generate(tiny, PROMPTS, decoding=DECODING)


def test_only_a_one_layer_control_moves_to_another_layer(tiny):
    second, third = (
        ld.find_control(tiny, CORPUS, "fr", ld.Recipe("diffmean", layer=n, alpha=3)) for n in (2, 3)
    )
    moved = ld.generate(tiny, PROMPTS, second, ld.Steering("fr", layer=3), DECODING)
    assert moved == ld.generate(tiny, PROMPTS, third, decoding=DECODING)
    everywhere = ld.find_control(tiny, CORPUS, "fr", ld.Recipe("recover", alpha=1))
    with pytest.raises(ld.InputError, match="layer cannot be changed"):
        ld.generate(tiny, PROMPTS, everywhere, ld.Steering("fr", layer=3))


@pytest.mark.parametrize(("final_site", "final"), [("pre_mlp", 5), ("residual", 4)])
def test_the_authors_recipe(tiny, oracle, final_site, final):
    french, english = (mean_states(oracle, CORPUS[lang], start=0)[final] for lang in ("fr", "en"))
    best, *rest = np.argsort(-abs(french - english))[:9].tolist()
    choices = {"pool_first_token": True, "edit_first_token": True, "barred": [best]}
    recipe = ld.Recipe(layer=2, alpha=2, k=8, final_site=final_site, **choices)
    control = ld.find_control(tiny, CORPUS, "fr", recipe)
    assert control["fr"].indices.tolist() == rest
    texts = generate_with_fixed_neurons(
        oracle, {(Site.RESIDUAL, 2, n): 2 * french[n] for n in rest}
    )
    assert ld.generate(tiny, PROMPTS, control, decoding=DECODING) == texts


@pytest.mark.parametrize("setting", ["parallel", "monolingual"])
def test_into_english_takes_the_same_dimensions_with_the_english_mean(tiny, oracle, setting):
    recipe = ld.Recipe(setting=setting, layer=2, alpha=1)
    french = ld.find_control(tiny, CORPUS, "fr", recipe)["fr"]
    control = ld.find_control(tiny, CORPUS, "en", dataclasses.replace(recipe, source_lang="French"))
    np.testing.assert_array_equal(control["en"].indices, french.indices)
    expected = mean_states(oracle, CORPUS["en"])[-1, french.indices]
    np.testing.assert_allclose(control["en"].values, expected, rtol=1e-3)
    prompt = ld.fill_template("paper", FRENCH[0], source_lang=control.source_lang)
    assert prompt.startswith("Translate a French sentence") and "English" not in prompt


def test_random_dimensions_follow_the_seed_and_avoid_barred_ones(tiny):
    def draw(seed):
        recipe = ld.Recipe("random", layer=2, alpha=1, k=20, seed=seed, barred=range(30))
        return ld.find_control(tiny, CORPUS, "fr", recipe)["fr"].indices.tolist()

    assert draw(0) == draw(0) != draw(1)
    assert len(set(draw(0))) == 20 and min(draw(0)) >= 30


def test_the_controls_that_edit_nothing(tiny):
    none, named = (ld.find_control(tiny, CORPUS, "fr", ld.Recipe(m)) for m in ("none", "named"))
    sources, asked = ENGLISH[:3], [ld.fill_template("named", each, "fr") for each in ENGLISH[:3]]
    for control, prompts in ((none, sources), (named, asked)):
        expected = ld.generate(tiny, prompts, decoding=DECODING)
        assert ld.generate(tiny, sources, control, decoding=DECODING) == expected


@pytest.mark.parametrize("method", ["diffmean", "recover", "kojima", "lape", "lape_zero", "random"])
def test_every_method_is_tuned_on_held_out_sentences(tiny, method):
    found = ld.find_control(tiny, CORPUS, "fr", ld.Recipe(method, tuning_sentences=2))["fr"]
    best = max(found.tuning["trials"], key=lambda trial: (trial["sentences"], trial["quality"]))
    assert len(found.tuning["trials"]) > 5 and found.tuning["quality"] == best["quality"]


def test_clamping_puts_every_token_level_with_the_targets_mean(tiny):
    corpus = {"en": ENGLISH[:8], "fr": FRENCH[:8]}
    control = ld.find_control(tiny, corpus, "fr", ld.Recipe("clamp", alpha=1))
    english, french = (np.mean(ld.capture(tiny, x, pooling="mean"), 0) for x in corpus.values())
    (states,) = ld.capture(tiny, ENGLISH[9], control)
    for layer in (2, 3):
        direction = french[layer] - english[layer]
        assert states[layer, 1:] @ direction == pytest.approx(french[layer] @ direction, rel=1e-3)
