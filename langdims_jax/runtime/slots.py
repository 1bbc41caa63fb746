"""Hands out the key-value pool's slots, and lets sequences that start alike share them."""

from collections.abc import Sequence

from langdims_jax.models.attention import SCRATCH_SLOT

_Key = tuple[int, int, int]  # the slot before, the token, its edit setting


class SlotAllocator:
    """A prefix tree of the prompts in flight, with a reference count on each slot."""

    def __init__(self, capacity: int) -> None:
        self._free = list(range(capacity - 1, SCRATCH_SLOT, -1))
        self._users = [0] * capacity
        self._slots: dict[_Key, int] = {}
        self._keys: dict[int, _Key] = {}

    @property
    def free(self) -> int:
        return len(self._free)

    def reserve(
        self, tokens: Sequence[int], settings: Sequence[int], private: int
    ) -> tuple[list[int], int] | None:
        """Slots for `tokens` and `private` more, and how many of them another sequence fills.

        None if the pool has no room yet.
        """
        slots = [SCRATCH_SLOT]
        for token, setting in zip(tokens, settings, strict=True):
            if (slot := self._slots.get((slots[-1], token, setting))) is None:
                break
            slots.append(slot)
        shared = len(slots) - 1
        if len(tokens) - shared + private > len(self._free):
            return None
        for token, setting in zip(tokens[shared:], settings[shared:], strict=True):
            key, slot = (slots[-1], token, setting), self._free.pop()
            self._slots[key], self._keys[slot] = slot, key
            slots.append(slot)
        slots = slots[1:] + [self._free.pop() for _ in range(private)]
        for slot in slots:
            self._users[slot] += 1
        return slots, shared

    def release(self, slots: Sequence[int]) -> None:
        for slot in reversed(slots):
            self._users[slot] -= 1
            if not self._users[slot]:
                self._free.append(slot)
                if key := self._keys.pop(slot, None):
                    del self._slots[key]
