"""Reads a prompt under several edits, and computes the layers below them once.

The unedited prompt is the trunk. Each edited version is a branch, which starts from the trunk's
states at the last stage that its edit leaves alone, and takes a copy of the keys and values below.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np

from langdims_jax.models.sites import Intervention
from langdims_jax.runtime.programs import Graft, Pool, Programs
from langdims_jax.runtime.steps import Track, prefill_steps


@dataclasses.dataclass
class Trunk:
    track: Track
    stop: int
    branches: list[tuple[Track, int]] = dataclasses.field(default_factory=list)  # and first stage


def read_branching(
    programs: Programs, pool: Pool, edit: Intervention | None, trunks: Sequence[Trunk]
) -> None:
    """Moves every track on to its trunk's stop."""
    # By slot: the trunk's slot of the same position, and the row that it has in the trunk's step.
    origins, rows = np.zeros((2, len(pool.tokens)), np.int32)
    for trunk in trunks:
        for track, _ in trunk.branches:
            origins[track.slots[: trunk.stop]] = trunk.track.slots
            # The pool keeps no hidden states, so the trunk rereads what a branch still needs.
            trunk.track.position = min(trunk.track.position, track.position)

    by_track = {trunk.track: trunk for trunk in trunks}
    work = [(trunk.track, trunk.stop) for trunk in trunks]
    for step, runs in prefill_steps(work, programs.plan, programs.key_bytes):
        passed = programs.forward(pool, programs.put(step), edit)
        rows[step.layout.slots] = range(len(step.tokens))
        by_stage: dict[int, list[tuple[Track, int]]] = {}
        for read, _ in runs:
            for track, stage in by_track[read].branches:
                if track.position < read.position:
                    by_stage.setdefault(stage, []).append((track, read.position))
        for stage, branches in by_stage.items():
            for branch_step, _ in prefill_steps(branches, programs.plan, programs.key_bytes):
                slots = origins[branch_step.layout.slots]
                graft = Graft(stage, passed[stage], rows[slots], slots)
                programs.forward(pool, programs.put(branch_step), edit, graft)
