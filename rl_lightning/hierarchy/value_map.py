"""A picture of a tier's values over a board."""

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def value_map(board: np.ndarray, values: np.ndarray, names: list[str]) -> "Figure":
    """A Matplotlib figure of `values` [cells], each labelled with its objects. Cells with NaN stay blank."""
    from matplotlib.figure import Figure  # slow to import

    values = values.reshape(board.shape[1:])
    figure = Figure((5.6, 4.6), dpi=80)
    axes = figure.add_axes((0.06, 0.06, 0.92, 0.9))
    figure.colorbar(axes.imshow(values, cmap="YlGn"), label="Value of the cell as a target")
    for y, x in np.argwhere(board.any(0) & ~np.isnan(values)):
        label = "\n".join(names[plane] for plane in board[:, y, x].nonzero()[0]).replace("_", "\n")
        box = {"facecolor": "white", "edgecolor": "none", "alpha": 0.7, "pad": 1}
        axes.text(x, y, label, ha="center", va="center", fontsize=8, bbox=box, parse_math=False)
    return figure
