"""Rows `[slot, chain, column]` in pages, so that neither growing them nor handing them over doubles them."""

from collections.abc import Iterator

import torch
from torch import Tensor

_LONGEST_PAGE = 256
_PAGE_ELEMENTS = 2**24


class Pages:
    """A cell is `slot * chains + chain`. `like` sets the device and dtype."""

    def __init__(self, chains: int, width: int, like: Tensor) -> None:
        self._length = 2 * max(1, min(_LONGEST_PAGE, _PAGE_ELEMENTS // (chains * width)) // 2)
        self._shape, self._cells, self.like = (self._length, chains, width), self._length * chains, like
        self.pages: list[Tensor] = []

    def write(self, cells: Tensor, rows: Tensor) -> None:
        cells, rows = cells.to(self.like.device), rows.to(self.like.device)
        numbers = cells // self._cells
        first, last = map(int, numbers.aminmax())
        while len(self.pages) <= last:
            self.pages.append(self.like.new_zeros(self._shape))
        for number in range(first, last + 1):
            own = (numbers == number).nonzero().flatten()
            self.pages[number].flatten(0, 1).index_copy_(
                0, cells[own] % self._cells, rows.index_select(0, own)
            )

    def rows(self, cells: Tensor) -> Tensor:
        return torch.stack(
            [self.pages[c // self._cells].flatten(0, 1)[c % self._cells] for c in cells.tolist()]
        )

    def between(self, start: int, stop: int) -> list[Tensor]:
        """Views that together hold these slots."""
        firsts = range(0, stop, self._length) if start < stop else ()
        views = (
            page[max(0, start - first) : stop - first]
            for first, page in zip(firsts, self.pages, strict=False)
        )
        return [view for view in views if len(view)]

    def drain(self, start: int, stop: int) -> Iterator[Tensor]:
        """As `between`, releasing each page once it has been used."""
        views, self.pages = self.between(start, stop)[::-1], []
        while views:
            yield views.pop()

    def halved(self) -> list[Tensor]:
        """Pages that hold only the odd slots."""
        pages = self.pages + [self.like.new_zeros(self._shape)] * (len(self.pages) % 2)
        return [torch.cat([a[1::2], b[1::2]]) for a, b in zip(pages[::2], pages[1::2], strict=True)]
