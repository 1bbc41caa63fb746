"""The choices that go into finding a control."""

import dataclasses

from langdims_jax.errors import InputError, require_range
from langdims_jax.steering.templates import template_text

METHODS = ("paper",)
SETTINGS = ("parallel", "monolingual")
POSITIONS = ("both", "prompt", "output")
MAX_ALPHA = 1_000_000  # far past any use, and short of overflow


def require_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise InputError(f"{name} is {value!r}, but must be one of {', '.join(choices)}.")


@dataclasses.dataclass(frozen=True)
class Recipe:
    """What is left as None follows from the model and the corpus, or is tuned.

    Attributes:
        method: "paper" overwrites the top dimensions with the language's last-layer mean.
        setting: "parallel" compares with English, "monolingual" with the anchor layer.
            The default is parallel if the corpus has English.
        k: how many dimensions to overwrite; by default a tenth of the width.
        layer: where to overwrite; 0 is the embedding output and j follows block j.
        alpha: the factor on the values written.
        anchor: the monolingual setting's layer; by default at 5/8 of the depth.
        positions: whether "prompt" tokens, "output" tokens or "both" are edited.
        sentences: how many sentences the means are taken over.
        tuning_sentences: how many others the best settings are compared on.
        template: the prompt to tune on: "plain", "paper", or a text with {source}.
        named_template: a prompt that names the {language}. With no translations in the corpus,
            the model's answers to it are the references for tuning.
        chat: whether tuning wraps prompts in the model's chat template.
        seed: picks the sentences.
    """

    method: str = "paper"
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

    def __post_init__(self) -> None:
        require_choice("method", self.method, METHODS)
        require_choice("setting", self.setting or SETTINGS[0], SETTINGS)
        require_choice("positions", self.positions, POSITIONS)
        require_range("alpha", self.alpha or 0, 0, MAX_ALPHA)
        require_range("sentences", self.sentences, 1)
        require_range("tuning_sentences", self.tuning_sentences, 1)
        require_range("seed", self.seed, 0)
        template_text(self.template)
        template_text(self.named_template)

    @property
    def needs_tuning(self) -> bool:
        return self.layer is None or self.alpha is None
