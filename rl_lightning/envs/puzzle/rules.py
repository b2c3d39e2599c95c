"""The rules, compiled. After the player's move the objects react, in the order of `_react`, and then it is judged."""

import numpy as np

from rl_lightning.envs.puzzle import objects as o
from rl_lightning.kernels import below, kernel, uniform

_LOOSE = o.ROCK | o.COCONUT
_MOVED = 1 << 30  # marks, during a reaction, a cell whose object has had its turn


@kernel
def _at(board: np.ndarray, x: int, y: int) -> int:
    return board[y, x] if 0 <= y < board.shape[0] and 0 <= x < board.shape[1] else o.WALL


@kernel
def _present(board: np.ndarray) -> int:
    kinds = 0
    for cell in board.flat:
        kinds |= cell
    return kinds


@kernel
def _carry(board: np.ndarray, kinds: int, x: int, y: int, to_x: int, to_y: int) -> None:
    board[to_y, to_x] |= board[y, x] & kinds
    board[y, x] &= ~kinds


@kernel
def _move(board: np.ndarray, x: int, y: int, dx: int, dy: int) -> bool:
    to_x, to_y = x + dx, y + dy
    ahead = _at(board, to_x, to_y)
    if ahead & o.WALL or (not ahead and _at(board, to_x, to_y - 1) & _LOOSE):
        return False
    for door, key in ((o.YELLOW_DOOR, o.YELLOW_KEY), (o.RED_DOOR, o.RED_KEY), (o.BLUE_DOOR, o.BLUE_KEY)):
        if ahead & door and _present(board) & key:
            return False
    if ahead & _LOOSE:
        if dy or not _at(board, to_x, to_y + 1) or _at(board, to_x + dx, to_y):
            return False
        _carry(board, _LOOSE, to_x, to_y, to_x + dx, to_y)
    _carry(board, o.PLAYER, x, y, to_x, to_y)
    return True


@kernel
def _new_key(board: np.ndarray, key: int, stream: np.ndarray) -> None:
    """On a random cell of x 3 to 5, y 2 to 5 without a key, a wall or the player; on a map with none, anywhere."""
    for left, right, top, bottom in ((3, 6, 2, 6), (0, board.shape[1], 0, board.shape[0])):
        seen, chosen_x, chosen_y = 0, 0, 0
        for y in range(top, bottom):
            for x in range(left, right):
                if not _at(board, x, y) & (o.KEYS | o.PLAYER | o.WALL):
                    seen += 1
                    if below(stream, seen) == 0:
                        chosen_x, chosen_y = x, y
        if seen:
            board[chosen_y, chosen_x] |= key
            return


@kernel
def _fall(board: np.ndarray, kind: int) -> None:
    for y in range(board.shape[0] - 1, -1, -1):  # from the bottom, so that a stack falls together
        slid_to = -1
        for x in range(board.shape[1]):
            if not board[y, x] & kind or x == slid_to:
                continue
            if not _at(board, x, y + 1):
                _carry(board, kind, x, y, x, y + 1)
                if kind == o.ROCK and _at(board, x, y + 2) & o.COCONUT:
                    board[y + 2, x] = board[y + 2, x] & ~o.COCONUT | o.GOLD
            elif _at(board, x, y + 1) & _LOOSE:
                for side in (x - 1, x + 1):
                    if not _at(board, side, y) and not _at(board, side, y + 1):
                        _carry(board, kind, x, y, side, y)
                        slid_to = side
                        break


@kernel
def _roam(board: np.ndarray, stream: np.ndarray) -> None:
    for y in range(board.shape[0]):
        for x in range(board.shape[1]):
            if board[y, x] & (o.MONSTER | _MOVED) != o.MONSTER:
                continue
            if not board[y, x] & o.HEADINGS:
                board[y, x] |= (o.FIRST_HEADING << below(stream, 5)) & o.HEADINGS  # the fifth outcome is to stay idle
                continue
            for heading in range(4):
                if board[y, x] & (o.FIRST_HEADING << heading):
                    ahead = _at(board, x + o.DX[heading], y + o.DY[heading])
                    if not ahead or ahead & (o.PLAYER | o.MONSTER) == o.PLAYER:
                        _carry(board, o.MONSTER | o.HEADINGS, x, y, x + o.DX[heading], y + o.DY[heading])
                        board[y + o.DY[heading], x + o.DX[heading]] |= _MOVED
            board[y, x] &= ~o.HEADINGS
    for i in range(board.size):
        board.flat[i] &= ~_MOVED


@kernel
def _works(failure: float, stream: np.ndarray) -> bool:
    return failure == 0 or uniform(stream) >= failure


@kernel
def _react(board: np.ndarray, x: int, y: int, needs: np.ndarray, failure: float, stream: np.ndarray) -> None:
    here, present = board[y, x], _present(board)
    for kind in (o.GOLD, o.DIRT, o.YELLOW_KEY, o.RED_KEY, o.BLUE_KEY):
        if here & kind and _works(failure, stream):
            board[y, x] &= ~kind
            if kind & (o.RED_KEY | o.BLUE_KEY):
                _new_key(board, o.RED_KEY + o.BLUE_KEY - kind, stream)
    for i in range(o.N_GEMS):
        if here & (o.FIRST_GEM << i) and not present & needs[i] and _works(failure, stream):
            board[y, x] &= ~(o.FIRST_GEM << i)
    for kind in (o.ROCK, o.COCONUT):
        if present & kind and _works(failure, stream):
            _fall(board, kind)
    if present & o.MONSTER and _works(failure, stream):
        _roam(board, stream)


@kernel
def _is_won(board: np.ndarray, all_gone: int, one_gone: int) -> bool:
    present = _present(board)
    if present & (o.GOLD | o.COCONUT | all_gone) or (one_gone and present & one_gone == one_gone):
        return False
    for cell in board.flat:  # noqa: SIM110 (numba has no generator expressions)
        if cell & (o.PARCEL | o.DEPOT) == o.PARCEL:
            return False
    return True


@kernel
def step(
    boards: np.ndarray,
    actions: np.ndarray,
    needs: np.ndarray,
    all_gone: int,
    one_gone: int,
    failure: float,
    streams: np.ndarray,
    rewards: np.ndarray,
) -> None:
    """Play one move on each board, in place. A reward other than 0 ends its game."""
    for i in range(len(boards)):
        board, stream, cell = boards[i], streams[i], 0
        while not board.flat[cell] & o.PLAYER:
            cell += 1
        y, x = divmod(cell, board.shape[1])
        dx, dy = o.DX[actions[i]], o.DY[actions[i]]
        if _move(board, x, y, dx, dy):
            carried = board[y, x] & (o.PARCEL | o.DEPOT) == o.PARCEL and not board[y + dy, x + dx] & o.PARCEL
            if carried and _works(failure, stream):
                _carry(board, o.PARCEL, x, y, x + dx, y + dy)
            x, y = x + dx, y + dy
        _react(board, x, y, needs, failure, stream)
        if board[y, x] & o.MONSTER:
            rewards[i] = -1
        elif board[y, x] & o.GOAL and _is_won(board, all_gone, one_gone) and _works(failure, stream):
            rewards[i] = 1


@kernel
def draw_planes(cells: np.ndarray, kinds: np.ndarray, planes: np.ndarray) -> None:
    """Fill `planes` [boards, kinds, cells] from `cells` [boards, cells]."""
    for i in range(len(cells)):
        for k in range(len(kinds)):
            kind = kinds[k]
            for j in range(cells.shape[1]):
                planes[i, k, j] = cells[i, j] & kind != 0
