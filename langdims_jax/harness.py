"""A model class for lm-evaluation-harness, so that its tasks run on a steered model.

    python -m langdims_jax.harness --model langdims --tasks xnli_fr \\
        --model_args pretrained=NAME,control=control.safetensors,lang=fr
"""

import collections
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

# The harness would list its own models only while no other is registered.
import lm_eval.models  # noqa: F401
from lm_eval import utils
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs
from tqdm import tqdm

from langdims_jax.errors import InputError
from langdims_jax.models.loading.tokenizer_files import load_reference
from langdims_jax.models.sites import Intervention
from langdims_jax.runtime.decoding import Decoding
from langdims_jax.runtime.generate.completing import complete
from langdims_jax.runtime.generate.requests import Request
from langdims_jax.runtime.model import LanguageModel
from langdims_jax.runtime.states.likelihood import likelihoods
from langdims_jax.steering.control import Control, load_control
from langdims_jax.steering.edits import Steering
from langdims_jax.steering.interventions.kinds import StateEdit
from langdims_jax.steering.interventions.vectors import load_vector
from langdims_jax.steering.requests import guarded, specs_for, steered_requests
from langdims_jax.store.identity import digest

_USUAL_OUTPUT = 256  # tokens, as in the harness's own models


@register_model("langdims")
class HarnessModel(TemplateLM):
    """As in the harness's `hf` model, a context that is too long loses its start.

    Args:
        pretrained: a `LanguageModel`, or its name.
        control, lang, edits, allow_other_weights: as in `generate`. `control` can be a path.
        vector: a file for `load_vector`.
        layer, alpha: the control's, or without one the vector's.
        batch_size, max_batch_size, device: the harness passes these, and the engine sets its own.
    """

    def __init__(
        self,
        pretrained: LanguageModel | str,
        control: Control | str | os.PathLike[str] | None = None,
        lang: str | None = None,
        *,
        edits: Sequence[StateEdit] = (),
        vector: str | None = None,
        layer: int | None = None,
        alpha: float | None = None,
        allow_other_weights: bool = False,
        dtype: str | None = None,
        revision: str | None = None,
        mesh: str | int | None = None,
        max_length: int | None = None,
        seed: int = 0,
        batch_size: object = None,
        max_batch_size: object = None,
        device: object = None,
    ) -> None:
        super().__init__()
        if not isinstance(pretrained, LanguageModel):
            pretrained = LanguageModel(pretrained, dtype, revision, mesh=mesh)
        if control is not None and not isinstance(control, Control):
            control = load_control(Path(control).expanduser())
        if not (control or vector) and (layer, alpha) != (None, None):
            raise InputError("layer and alpha change a control or a vector; give one.")
        self.model, self._seed, self._edits = pretrained, seed, list(edits)
        steering = Steering(control.resolve(lang), layer, alpha) if control else lang
        (self._spec,) = specs_for(pretrained, 1, control, steering, allow_other_weights)
        if self._spec and self._spec.language.template:
            raise InputError("This control rewrites prompts, which are the task's own here.")
        if vector:
            own = (None, 1.0) if control else (layer, 1.0 if alpha is None else alpha)
            self._edits += load_vector(vector, *own)
        self.tokenizer = load_reference(pretrained.checkpoint.tokenizer_folder)
        self.max_length = min(max_length or pretrained.config.context, pretrained.config.context)

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        bos = self.tokenizer.bos_token_id
        return self.eot_token_id if bos is None else bos

    @property
    def tokenizer_name(self) -> str:
        return self.model.checkpoint.tokenizer_hash

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: Any
    ) -> list[int]:
        return self.model.tokenizer.encode_whole([string], add_special_tokens is not False)[0]

    def apply_chat_template(self, chat_history: list, add_generation_prompt: bool = True) -> str:
        return self.tokenizer.apply_chat_template(
            chat_history,
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
        )

    def _steered(
        self, prompts: Sequence[list[int]], limits: Sequence[int]
    ) -> tuple[Intervention, list[Request]]:
        specs = [self._spec] * len(prompts)
        return steered_requests(self.model.config, prompts, specs, limits, self._edits)

    def _cut(self, context: list[int], room: int) -> list[int]:
        if room < 1:
            raise InputError(
                f"An answer leaves no room for its context in {self.max_length} tokens."
            )
        return context[-room:] or [self.prefix_token_id]

    def _loglikelihood_tokens(self, requests: Sequence, **_: Any) -> list[tuple[float, bool]]:
        tails = [tail for *_, tail in requests]
        heads = [self._cut(head, self.max_length + 1 - len(tail)) for _, head, tail in requests]
        edit, asked = self._steered(heads, list(map(len, tails)))
        found = [
            (float(each.log_probs.sum(dtype=float)), bool(each.is_greedy.all()))
            for each in likelihoods(self.model, asked, tails, edit)
        ]
        for (texts, *_), result in zip(requests, found, strict=True):
            if texts:
                self.cache_hook.add_partial("loglikelihood", texts, result)
        return found

    def loglikelihood_rolling(
        self, requests: list[Instance], disable_tqdm: bool = False
    ) -> list[float]:
        owners, windows, totals = [], [], [0.0] * len(requests)
        for number, request in enumerate(requests):
            tokens = self.tok_encode(request.args[0])
            for window in utils.get_rolling_token_windows(
                tokens, self.prefix_token_id, self.max_length, 1
            ):
                owners.append(number)
                windows.append((None, *utils.make_disjoint_window(window)))
        for number, (score, _) in zip(owners, self._loglikelihood_tokens(windows), strict=True):
            totals[number] += score
        return totals

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        groups, outputs = collections.defaultdict[Decoding, list[int]](list), [""] * len(requests)
        for number, request in enumerate(requests):
            groups[_decoding(request.args[1])].append(number)
        with tqdm(total=len(requests), unit="prompt", disable=disable_tqdm) as bar:
            for decoding, numbers in groups.items():
                limit = decoding.max_new_tokens
                contexts = (self.tok_encode(requests[number].args[0]) for number in numbers)
                prompts = [self._cut(each, self.max_length - limit) for each in contexts]
                edit, asked = self._steered(prompts, [limit] * len(prompts))
                edit, marks = guarded(self.model, edit, [self._spec])
                seeds = (int(digest([self._seed, number]), 16) for number in numbers)
                asked = [
                    x._replace(seed=seed, marks=marks[self._spec])
                    for x, seed in zip(asked, seeds, strict=True)
                ]
                for done in complete(self.model, asked, decoding, edit):
                    outputs[number := numbers[done.request]] = done.text
                    self.cache_hook.add_partial("generate_until", requests[number].args, done.text)
                    bar.update()
        return outputs


def _decoding(stated: dict[str, Any]) -> Decoding:
    given = dict(normalize_gen_kwargs(stated, _USUAL_OUTPUT))
    options = {
        "max_new_tokens": given.pop("max_gen_toks"),
        "stop": [*filter(None, given.pop("until"))],
    }
    options["repetition_penalty"] = given.pop("repetition_penalty", 1.0)
    sampling = {"temperature": 1.0, "top_k": 0, "top_p": 1.0}
    sampling = {name: given.pop(name, usual) for name, usual in sampling.items()}
    if given.pop("do_sample") and sampling["temperature"]:
        options |= sampling
    if given.pop("num_beams", 1) != 1 or given:
        raise InputError(
            f"The task asks for {', '.join(given) or 'beams'}, which is not implemented."
        )
    return Decoding(**options)


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
