"""Local tasks of each kind, beside the harness's own `hf` model."""

import json

import lm_eval
import pytest
import torch
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

import langdims_jax as ld
from langdims_jax.harness import HarnessModel
from tests.helpers import ENGLISH, FRENCH

TASKS = {
    "multiple_choice": {"doc_to_choice": "choices", "doc_to_target": "gold", "num_fewshot": 1},
    "loglikelihood_rolling": {"doc_to_text": "", "doc_to_target": "{{choices | join(' ')}}"},
    "generate_until": {
        "doc_to_target": "question",
        "generation_kwargs": {"until": ["e t"], "max_gen_toks": 6},
    },
}


@pytest.fixture(scope="module")
def evaluate(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    rows = [
        {"question": ENGLISH[n], "choices": ["a", *FRENCH[n : n + 3]], "gold": n % 4}
        for n in range(10)
    ]
    (folder / "rows.json").write_text(json.dumps(rows))
    files = {"data_files": {"test": str(folder / "rows.json")}, "cache_dir": str(folder / "cache")}
    for kind, own in TASKS.items():
        task = {"task": kind, "output_type": kind, "dataset_path": "json", "dataset_kwargs": files}
        task |= {"test_split": "test", "doc_to_text": "question"} | own
        (folder / f"{kind}.yaml").write_text(json.dumps(task))
    manager = TaskManager(include_path=str(folder), include_defaults=False)

    def responses(model, tasks=tuple(TASKS), **options):
        found = lm_eval.simple_evaluate(
            model, tasks=list(tasks), task_manager=manager, bootstrap_iters=0, **options
        )
        return {
            task: [x for row in found["samples"][task] for x in row["filtered_resps"]]
            for task in tasks
        }

    return responses


def assert_same_choices(ours, theirs):
    for own, other in zip(ours["multiple_choice"], theirs["multiple_choice"], strict=True):
        assert own == (pytest.approx(other[0], rel=1e-5), other[1])


def test_every_kind_of_task_gives_the_hf_models_answers(evaluate, tiny_folder, oracle):
    arguments = f"pretrained={tiny_folder},dtype=float32,mesh=1,max_length=80"
    ours = evaluate("langdims", model_args=arguments, batch_size=4)
    theirs = evaluate(HFLM(oracle.model, tokenizer=oracle.tokenizer, max_length=80))
    assert_same_choices(ours, theirs)
    assert ours["loglikelihood_rolling"] == pytest.approx(theirs["loglikelihood_rolling"], 1e-5)
    ours, theirs = ([x.rstrip("\ufffd") for x in each["generate_until"]] for each in (ours, theirs))
    assert ours == theirs


def test_a_steered_model_gives_the_answers_of_hooks(evaluate, tiny, oracle, control):
    model, french = HarnessModel(tiny, control, "fr", edits=[ld.Overwrite(2, 0, 1)]), control["fr"]

    def hook(module, inputs, states):
        states[:, 1:, french.indices.tolist()] = french.alpha * torch.tensor(french.values)
        states[:, 1:, 0] = 1

    with oracle._at_layer(2).register_forward_hook(hook):
        theirs = evaluate(HFLM(oracle.model, tokenizer=oracle.tokenizer), ["multiple_choice"])
    assert_same_choices(evaluate(model, ["multiple_choice"]), theirs)
