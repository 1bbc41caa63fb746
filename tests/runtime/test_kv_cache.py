import random

from langdims_jax.runtime.kv_cache import BlockManager


def test_slots_are_shared_only_by_equal_prefixes_and_all_come_back():
    rng, allocator, live = random.Random(0), BlockManager(60), []
    for _ in range(2000):
        tokens = [rng.randrange(2) for _ in range(rng.randrange(8))]
        settings = [rng.randrange(2) if n > 1 else 0 for n in range(len(tokens))]
        if reserved := allocator.reserve(tokens, settings, private=3):
            contents = [(*tokens[: n + 1], *settings[: n + 1]) for n in range(len(tokens))]
            contents += [object() for _ in range(3)]
            held = {content for _, others in live for content in others}
            assert reserved[1] == sum(content in held for content in contents)
            live.append((reserved[0], contents))
        if not reserved or rng.random() < 0.4:
            allocator.release(live.pop(rng.randrange(len(live)))[0])
        owners = {}
        for slots, contents in live:
            for slot, content in zip(slots, contents, strict=True):
                assert slot != 0 and owners.setdefault(slot, content) == content
    for slots, _ in live:
        allocator.release(slots)
    assert sorted(allocator.reserve([], [], private=59)[0]) == list(range(1, 60))
