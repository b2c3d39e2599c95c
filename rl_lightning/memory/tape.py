"""Rows of unknown number, which become one array without ever being held twice."""

import mmap

import numpy as np

_BLOCK_BYTES = 2**21


class Tape:
    """Rows in the order in which they came.

    Its blocks come straight from the system, which takes each back once it is copied. The C library would keep them.
    """

    def __init__(self) -> None:
        self._blocks: list[np.ndarray] = []
        self._used = 0  # rows of the last block. Those before it are cut to what they hold.

    def append(self, rows: np.ndarray) -> None:
        blocks = self._blocks
        if not blocks or self._used + len(rows) > len(blocks[-1]) or rows.dtype != blocks[-1].dtype:
            self._cut()
            n = len(rows) * max(_BLOCK_BYTES // max(rows.nbytes, 1), 1)
            pages = mmap.mmap(-1, max(n * rows[0].nbytes, 1), access=mmap.ACCESS_COPY)
            blocks.append(np.ndarray((n, *rows.shape[1:]), rows.dtype, pages))
            self._used = 0
        blocks[-1][self._used : self._used + len(rows)] = rows
        self._used += len(rows)

    def _cut(self) -> None:
        if self._blocks:
            self._blocks[-1] = self._blocks[-1][: self._used]

    def drain(self, places: np.ndarray | None = None) -> np.ndarray:
        """All rows as one array, with row i at `places[i]`. It leaves the tape empty."""
        self._cut()
        blocks, end = self._blocks, sum(map(len, self._blocks))
        joined = np.empty((end, *blocks[0].shape[1:]), np.result_type(*{block.dtype for block in blocks}))
        while blocks:
            rows = slice(end - len(blocks[-1]), end)
            joined[rows if places is None else places[rows]], end = blocks.pop(), rows.start
        return joined
