"""The choices that go into finding a control."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from langdims_jax.errors import InputError, require_range
from langdims_jax.runtime.decoding import PAPER_DECODING, Decoding
from langdims_jax.steering.methods import get_method, method_names, ranked_methods
from langdims_jax.steering.templates import template_text

AUTO = "auto"
TASKS = ("translate", "chat")
EXPORT_FORMATS = ("pytorch", "gguf", "lora")
SETTINGS = ("parallel", "monolingual")
POSITIONS = ("both", "prompt", "output", "answer")  # the answer starts at the prompt's last token
ALWAYS, ON_DRIFT = STEER = "always", "on_drift"
SITES = ("residual", "pre_mlp")
JUDGE = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"  # of relevance
COST_SENTENCES = 16  # of each language, on which the cost of steering is measured
MAX_ALPHA = 1_000_000  # far past any use, and short of overflow
_CHAT_TEMPLATES = {"template": "{source}", "named_template": "{source}\nAnswer in {language}."}
_CHAT_DECODING = Decoding(max_new_tokens=48, repetition_penalty=1.1)
_NOT_IN_EVERY_METHOD = (  # noqa: SIM905
    "setting layer k anchor positions site final_site barred pool_first_token edit_first_token"
).split()


def require_choice(name: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise InputError(f"{name} is {value!r}, but must be one of {', '.join(choices)}.")


@dataclasses.dataclass(frozen=True)
class Recipe:
    """What is left as None follows from the method, the model and the corpus, or is tuned.

    Attributes:
        method: a method's name, or "auto" for the best of "distilled", "paper" and "diffmean" on
            held-out sentences. A choice that "distilled" lacks, such as a layer, selects "paper".
        setting: "parallel" compares with the source language, "monolingual" with the anchor layer.
            The default is parallel if the corpus has the source language.
        k: how many dimensions to overwrite, by default a tenth of the width; or how many neurons.
        layer: where to edit; 0 is the embedding output and j follows block j.
        alpha: the factor on the values written or added.
        anchor: the monolingual setting's layer; by default at 5/8 of the depth.
        positions: whether "prompt" tokens, "output" tokens or "both" are edited; or the "answer",
            which is the prompt's last token and the output.
        sentences: how many sentences the means are taken over.
        tuning_sentences: how many others the best settings are compared on.
        template: the prompt to tune on: "plain", "paper", or a text with {source}.
        named_template: a prompt that names the {language}. It is the "named" method's, and with no
            translations in the corpus the model's answers to it are the references for tuning.
        chat: whether tuning wraps prompts in the model's chat template.
        seed: picks the sentences.
        source_lang: the language of the prompts' sentences, which steering leads away from.
        site: where in its layer "paper" and "random" edit: "residual" or "pre_mlp".
        final_site: where in the last block the final mean is taken; "pre_mlp" if it has that point.
        barred: dimensions that are never chosen; by default those with massive activations.
        pool_first_token: whether statistics include it. Only the neuron methods' do by default.
        edit_first_token: whether it is edited, with the same default.
        neuron_sentences: how many sentences of each language the neuron methods read.
        contrast_langs: the languages that neurons must tell the target from; by default those of
            en, de, fr, es, zh and ja that the corpus has.
        task: "translate", or "chat" for answers to questions; the corpus then holds questions.
        steer: "always", or "on_drift" to act only once an output leaves the language.
    """

    method: str = AUTO
    setting: str | None = None
    k: int | None = None
    layer: int | None = None
    alpha: float | None = None
    anchor: int | None = None
    positions: str = "both"
    sentences: int = 50
    tuning_sentences: int = 32
    template: str = "plain"
    named_template: str = "named"
    chat: bool = False
    seed: int = 0
    source_lang: str = "en"
    site: str = "residual"
    final_site: str | None = None
    barred: Sequence[int] | None = None
    pool_first_token: bool | None = None
    edit_first_token: bool | None = None
    neuron_sentences: int = 500
    contrast_langs: Sequence[str] | None = None
    task: str = TASKS[0]
    steer: str = ALWAYS

    def __post_init__(self) -> None:
        require_choice("method", self.method, [AUTO, *method_names()])
        require_choice("task", self.task, TASKS)
        require_choice("steer", self.steer, STEER)
        if self.steer == ON_DRIFT:
            require_choice("With on_drift, positions", self.positions, ("both", "answer"))
            object.__setattr__(self, "positions", "answer")
        if self.task == "chat":
            object.__setattr__(self, "chat", True)
            for name, text in _CHAT_TEMPLATES.items():
                if getattr(self, name) == getattr(Recipe, name):
                    object.__setattr__(self, name, text)
        require_choice("setting", self.setting or SETTINGS[0], SETTINGS)
        require_choice("positions", self.positions, POSITIONS)
        require_choice("site", self.site, SITES)
        require_choice("final_site", self.final_site or SITES[0], SITES)
        require_range("alpha", self.alpha or 0, 0, MAX_ALPHA)
        for name in ("sentences", "tuning_sentences", "neuron_sentences"):
            require_range(name, getattr(self, name), 1)
        require_range("seed", self.seed, 0)
        if self.barred is not None:
            object.__setattr__(self, "barred", tuple(sorted(set(map(int, self.barred)))))
        if isinstance(self.contrast_langs, str):
            object.__setattr__(self, "contrast_langs", self.contrast_langs.split(","))
        template_text(self.template)
        template_text(self.named_template)

    @property
    def methods(self) -> list[str]:
        """Those that compete."""
        if self.method != AUTO:
            return [self.method]
        usual = [name for name in ranked_methods()[::-1] if self.task in get_method(name).auto_for]
        if not (able := [name for name in usual if not self.lacked_by(name)]):
            raise InputError(
                f"A {self.task} control is {usual[0]}, and that method has no "
                f"{self.lacked_by(usual[0])[0]}. Leave it out, or name another method."
            )
        return able if able[0] == usual[0] else able[:1]

    def lacked_by(self, method: str) -> list[str]:
        """The choices that were made, and that it does not have."""
        own = get_method(method).axes + get_method(method).options
        lacked = (name for name in _NOT_IN_EVERY_METHOD if name not in own)
        given = [name for name in lacked if getattr(self, name) != getattr(Recipe, name)]
        return [name for name in given if getattr(self, name) != "answer"]  # which all have

    @property
    def decoding(self) -> Decoding:
        """How outputs are made while a control is found."""
        return _CHAT_DECODING if self.task == "chat" else PAPER_DECODING

    def part[Part: NamedTuple](self, kind: type[Part]) -> Part:
        """The few choices that one stage takes."""
        return kind._make(getattr(self, name) for name in kind._fields)
