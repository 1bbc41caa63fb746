"""Who holds which page of the cache."""

from collections.abc import Sequence

import numpy as np

from langdims_jax.runtime.kv_cache import Pool
from langdims_jax.runtime.paged_attention.layout import SCRATCH
from langdims_jax.runtime.steps import Indices, Runs


def page_contents(tokens: Sequence[int], edit_ids: Indices, page: int) -> list[bytes]:
    """What each whole page of these tokens holds, as the prefix tree knows it."""
    whole = len(tokens) - len(tokens) % page
    pairs = np.stack([tokens[:whole], edit_ids[:whole]], axis=1, dtype=np.int32, casting="unsafe")
    return pairs.ravel().view(f"V{pairs.itemsize * 2 * page}").tolist()


class BlockManager:
    """Hands out a pool's pages as sequences grow, lowest first, so that few are ever touched.

    Prompts form a prefix tree of whole pages, and those that start alike share them. A page stays
    in the tree until it is handed out again, so a prefix outlives the rows that computed it.
    """

    def __init__(self, pool: Pool, page: int, seats: int, width: int) -> None:
        self.pool, self.page, self.free = pool, page, pool.pages - 1
        self.tables = np.full((seats, width), SCRATCH, np.int32)
        self._first, self._held = np.zeros((2, seats), int)  # a seat's live entries lie between
        self._users, self._serials = np.zeros((2, pool.pages), int)
        self._users[SCRATCH], self._touched, self._issued = 1, 1, 0
        # From the serial of the page before, and a page's content, to that page and its serial.
        self._tree: dict[tuple[int, bytes], tuple[int, int]] = {}

    def find(self, contents: Sequence[bytes]) -> list[int]:
        """The pages that hold the start of these contents."""
        pages, serial = [], 0
        for content in contents:
            page, serial = self._tree.get((serial, content), (SCRATCH, -1))
            if self._serials[page] != serial:
                break
            pages.append(page)
        return pages

    def cost(self, found: list[int], length: int) -> int:
        """How many free pages a sequence of this length takes, if it starts with those found."""
        return min(-(-length // self.page), self.pool.most) - self._in_use(found)

    def start(self, seat: int, found: list[int], contents: Sequence[bytes]) -> None:
        """Gives a seat the pages that were found, and new ones for the other contents."""
        self.free -= len(found) - self._in_use(found)
        self._users[found] += 1
        new = self._take(len(contents) - len(found)).tolist()
        self.tables[seat, : len(contents)], self._held[seat] = found + new, len(contents)
        serials = self._serials[[*found[-1:]] or [SCRATCH]].tolist() + self._serials[new].tolist()
        before = zip(serials, contents[len(found) :], strict=False)
        self._tree.update(zip(before, zip(new, serials[1:], strict=True), strict=True))
        if len(self._tree) > 4 * self._touched:
            self._tree = {k: x for k, x in self._tree.items() if self._serials[x[0]] == x[1]}

    def missing(self, seats: Indices, lengths: Indices) -> Indices:
        """The further pages that each seat would hold at that length."""
        wanted = np.minimum(-(-lengths // self.page), self._first[seats] + self.pool.most)
        return np.maximum(wanted - self._held[seats], 0)

    def grow(self, seats: Indices, lengths: Indices) -> None:
        counts = self.missing(seats, lengths)
        self.tables[Runs(seats, self._held[seats], counts).cells()] = self._take(counts.sum())
        self._held[seats] += counts

    def slide(self, seats: Indices, positions: Indices) -> None:
        """Frees the pages that the window has left behind at these positions."""
        if self.pool.window:
            self._drop(seats, np.maximum(positions + 1 - self.pool.window, 0) // self.page)

    def release(self, seat: int, computed: int) -> None:
        """Of the seat's tokens, only the first `computed` may be found again."""
        unfilled = self.tables[seat, computed // self.page : self._held[seat]]
        self._serials[unfilled[self._users[unfilled] == 1]] = 0
        self._drop(np.array([seat]), self._held[[seat]])
        self._first[seat] = self._held[seat] = 0

    def _in_use(self, pages: list[int]) -> int:
        return int(np.count_nonzero(self._users[pages]))

    def _drop(self, seats: Indices, firsts: Indices) -> None:
        cells = Runs(seats, self._first[seats], firsts - self._first[seats]).cells()
        pages, self.tables[cells], self._first[seats] = self.tables[cells], SCRATCH, firsts
        np.subtract.at(self._users, pages, 1)
        self.free += len(np.unique(pages[self._users[pages] == 0]))

    def _take(self, count: int) -> Indices:
        pages = np.flatnonzero(self._users[: self._touched + count] == 0)[:count]
        self._users[pages], self._serials[pages] = 1, self._issued + 1 + np.arange(count)
        self._touched = max(self._touched, int(pages.max(initial=0)) + 1)
        self.free, self._issued = self.free - count, self._issued + count
        return pages
