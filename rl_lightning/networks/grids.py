"""Networks for boards of planes, [planes, height, width], whose first plane shows the player."""

import torch
import torch.nn.functional as F
from gymnasium import spaces
from torch import Tensor, nn

from rl_lightning import checks
from rl_lightning.errors import SettingError
from rl_lightning.networks.models import mlp
from rl_lightning.settings import Count, checked


def board_shape(space: spaces.Space, user: str) -> tuple[int, int, int]:
    """Planes, height and width."""
    if not isinstance(space, spaces.Box | spaces.MultiBinary) or len(space.shape) != 3:
        hint = " The wrapper rl_lightning.envs.MiniGridPlanes makes them." * ("mission" in getattr(space, "spaces", ()))
        raise SettingError(
            f"{user} needs observations of [planes, height, width], the player first, not {space}.{hint}"
        )
    planes, height, width = space.shape
    return planes, height, width


class CenteredView(nn.Module):
    """The other planes as the player sees them, flattened. What lies outside the board is 0."""

    cells: Tensor

    @checked
    def __init__(self, observation_space: spaces.Space, size: Count | None = None) -> None:
        """
        Args:
            observation_space: The space of the preprocessed observation.
            size: The side of the view, an odd number. Default: the whole board is in view from every cell.
        """
        super().__init__()
        _, height, width = board_shape(observation_space, "CenteredView")
        if size is not None and not size % 2:
            raise checks.refuse("size", size, "odd")
        reach_y, reach_x = (height - 1, width - 1) if size is None else (size // 2,) * 2
        index = torch.arange(height * width).view(height, width)
        padded = F.pad(index, (reach_x, reach_x, reach_y, reach_y), value=height * width)
        views = padded.unfold(0, 2 * reach_y + 1, 1).unfold(1, 2 * reach_x + 1, 1)
        self.register_buffer("cells", views.reshape(height * width, -1).clone(), persistent=False)

    def forward(self, board: Tensor) -> Tensor:
        planes = board.flatten(2)
        in_view, others = self.cells[planes[:, 0].argmax(-1)], F.pad(planes[:, 1:], (0, 1))
        return others.gather(2, in_view.unsqueeze(1).expand(-1, others.shape[1], -1)).flatten(1)


class Nearness(nn.Module):
    """How near each cell is to the one that a plane shows, from 0 to 1, by value iteration (Tamar et al., 2016).

    It learns how much each cell discounts a way, from what the cell holds and which objects are left.
    """

    def __init__(self, planes: int, source: int, iterations: int) -> None:
        super().__init__()
        self.source, self.iterations = source, iterations
        self.content, self.context = nn.Linear(planes, 16), nn.Linear(planes, 16, bias=False)
        self.discount = nn.Linear(16, 1)

    def forward(self, board: Tensor) -> Tensor:
        cells = self.content(board.movedim(1, -1)) + self.context(board.amax((2, 3)))[:, None, None]
        discounts = torch.sigmoid(4 * self.discount(cells.relu())[..., 0].float() + 2)
        values = board[:, self.source].float()
        for _ in range(self.iterations):
            padded = F.pad(values, (1, 1, 1, 1))
            across = padded[:, 1:-1, :-2].maximum(padded[:, 1:-1, 2:])
            along = padded[:, :-2, 1:-1].maximum(padded[:, 2:, 1:-1])
            values = values.maximum(discounts * across.maximum(along))
        return values.to(board.dtype)


class ValueIteration(nn.Module):
    """Plans the way to the cell that the last plane shows.

    Its features are the `Nearness` to that cell around the player, beside the planes there.
    """

    @checked
    def __init__(self, observation_space: spaces.Space, iterations: Count | None = None, size: Count = 3) -> None:
        """
        Args:
            observation_space: The space of the preprocessed observation.
            iterations: The longest way that it can find. Default: the board's height and width together.
            size: The side of the view around the player, an odd number.
        """
        super().__init__()
        planes, height, width = board_shape(observation_space, "ValueIteration")
        self.nearness = Nearness(planes, -1, iterations or height + width)
        self.view = CenteredView(spaces.Box(0, 1, (planes + 1, height, width)), size)

    def forward(self, board: Tensor) -> Tensor:
        return self.view(torch.cat([board, self.nearness(board)[:, None]], 1))


class CellValues(nn.Module):
    """One value for each cell, [batch, height · width], from what the cell holds, where it is, and the whole board.

    The cells share their weights, so that what is learned of an object holds wherever it lies. With `iterations`, a
    cell also holds its `Nearness` to the player, which tells whether a way to it is open.
    """

    def __init__(
        self, observation_space: spaces.Space, context_width: int = 64, cell_width: int = 32, iterations: int = 0
    ) -> None:
        super().__init__()
        planes, height, width = board_shape(observation_space, "CellValues")
        self.context = mlp(planes * (height * width + 1), [context_width], cell_width + 1)
        self.content = nn.Linear(planes + bool(iterations), cell_width, bias=False)
        self.position = nn.Parameter(0.1 * torch.randn(height * width, cell_width))
        self.value = nn.Linear(cell_width, 1, bias=False)
        self.nearness = Nearness(planes, 0, iterations) if iterations else None

    def forward(self, board: Tensor) -> Tensor:
        planes = board.flatten(2)
        context = self.context(torch.cat([planes.flatten(1), planes.amax(2)], 1))  # with which objects are left
        if self.nearness is not None:
            planes = torch.cat([planes, self.nearness(board).flatten(1)[:, None]], 1)
        cells = self.content(planes.transpose(1, 2)) + self.position + context[:, None, 1:]
        return self.value(cells.relu()).squeeze(-1).float() + context[:, :1].float()
