"""Reads a prompt under several edits, and computes the layers below them once.

The unedited prompt is the trunk. Each edited version is a branch, which starts from the trunk's
states at the last stage that its edit leaves alone, and takes a copy of the keys and values below.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from langdims_jax.models.sites import Intervention
from langdims_jax.runtime.kv_cache import KVCache
from langdims_jax.runtime.model_runner import Graft, ModelRunner
from langdims_jax.runtime.steps import TokenSequence, prefill_steps


class Trunk(NamedTuple):
    sequence: TokenSequence
    stop: int
    branches: list[tuple[TokenSequence, int]]  # each with its first stage


def read_branching(
    runner: ModelRunner, cache: KVCache, edit: Intervention | None, trunks: Sequence[Trunk]
) -> None:
    """Moves every sequence on to its trunk's stop."""
    # By slot: the trunk's slot of the same position, and the row that it has in the trunk's step.
    origins, rows = np.zeros((2, len(cache.tokens)), np.int32)
    for trunk in trunks:
        for sequence, _ in trunk.branches:
            origins[sequence.slots[: trunk.stop]] = trunk.sequence.slots
            # The cache keeps no hidden states, so the trunk rereads what a branch still needs.
            trunk.sequence.position = min(trunk.sequence.position, sequence.position)

    trunk_of = {trunk.sequence: trunk for trunk in trunks}
    work = [(trunk.sequence, trunk.stop) for trunk in trunks]
    for step, runs in prefill_steps(work, runner.sizes, runner.key_bytes):
        passed = runner.forward(cache, runner.put(step), edit)
        rows[step.layout.slots] = range(len(step.tokens))
        by_stage: dict[int, list[tuple[TokenSequence, int]]] = {}
        for read, _ in runs:
            for sequence, stage in trunk_of[read].branches:
                if sequence.position < read.position:
                    by_stage.setdefault(stage, []).append((sequence, read.position))
        for stage, branches in by_stage.items():
            for branch_step, _ in prefill_steps(branches, runner.sizes, runner.key_bytes):
                slots = origins[branch_step.layout.slots]
                graft = Graft(stage, passed[stage], rows[slots], slots)
                runner.forward(cache, runner.put(branch_step), edit, graft)
