import random

import numpy as np
import pytest

from langdims_jax.runtime.block_manager import BlockManager
from langdims_jax.runtime.kv_cache import Pool


@pytest.mark.parametrize("window", [None, 3])
def test_pages_are_shared_only_by_equal_prefixes_and_all_come_back(window):
    rng, blocks = random.Random(0), BlockManager(Pool(window, 60, 99), page=1, seats=8, width=12)
    live, written, shared = {}, {}, 0  # by seat, what its pages must hold; by page, what it holds
    for _ in range(3000):
        seat = rng.randrange(8)
        if seat in live:
            blocks.release(seat, computed=len(live.pop(seat)))
            continue
        prompt = [rng.randbytes(1).translate(bytes([0, 1] * 128)) for _ in range(rng.randrange(8))]
        found, length = blocks.find(prompt), np.array([len(prompt) + 3])
        if blocks.cost(found, length[0]) > (free := blocks.free):
            continue
        cost = blocks.cost(found, length[0])
        blocks.start(seat, found, prompt), blocks.grow(np.array([seat]), length)
        assert blocks.free == free - cost
        if rng.random() < 0.2:  # pre-empted before anything is computed
            written |= dict.fromkeys(blocks.tables[seat, len(found) :])
            blocks.release(seat, computed=len(found))
            continue
        live[seat] = [prompt[: n + 1] for n in range(len(prompt))] + [object() for _ in range(3)]
        written |= list(zip(blocks.tables[seat], live[seat], strict=False))[len(found) :]
        blocks.slide(np.array([seat]), length - 1)
        shared += len(found)
        for other, contents in live.items():
            kept = slice(-(window or 0), None)
            pages = blocks.tables[other, : len(contents)][kept]
            assert 0 not in pages and [written[page] for page in pages] == contents[kept]
    for seat, contents in live.items():
        blocks.release(seat, len(contents))
    assert blocks.free == 59 and not blocks.tables.any() and shared > 500
