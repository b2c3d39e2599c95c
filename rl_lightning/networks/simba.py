"""SimBa (Lee et al., 2025): residual blocks with layer normalisation, which keep a large critic from overfitting."""

from gymnasium import spaces
from torch import Tensor, nn

from rl_lightning.batch import Tree
from rl_lightning.errors import SettingError
from rl_lightning.networks.encoders import EncoderFactory, build_encoder, is_recurrent, output_width
from rl_lightning.settings import Count, checked

_WIDENING = 4


class Residual(nn.Sequential):
    """x + W₂ ReLU(W₁ LayerNorm(x))."""

    def __init__(self, width: int) -> None:
        widen, narrow = nn.Linear(width, _WIDENING * width), nn.Linear(_WIDENING * width, width)
        for layer in (widen, narrow):
            nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
        super().__init__(nn.LayerNorm(width), widen, nn.ReLU(), narrow)

    def forward(self, input: Tensor) -> Tensor:
        return input + super().forward(input)


class SimBa(nn.Module):
    """A linear layer, residual blocks, and a layer norm. In a Q-critic, the blocks read the action too.

    The paper's network also has `normalize_observations=True` and `net_arch=[]`.
    """

    @checked
    def __init__(
        self,
        observation_space: spaces.Space,
        hidden_size: Count = 128,
        n_blocks: Count = 1,
        encoder: EncoderFactory | None = None,
    ) -> None:
        """
        Args:
            observation_space: The space of the preprocessed observation.
            hidden_size: Width of the features. Each block is four times as wide inside.
            n_blocks: Residual blocks.
            encoder: Applied to the observation first. Default: chosen from the space.
        """
        super().__init__()
        self.hidden_size, self.n_blocks = hidden_size, n_blocks
        self.encoder = build_encoder(encoder, observation_space, "encoder")
        if is_recurrent(self.encoder):
            raise SettingError("Put SimBa inside the recurrent network, as GRU(encoder=SimBa), not around it.")
        self.blocks = self.make_blocks(output_width(self.encoder, observation_space))

    def make_blocks(self, width: int) -> nn.Sequential:
        """All that follows the encoder, for inputs of this width."""
        blocks = [Residual(self.hidden_size) for _ in range(self.n_blocks)]
        return nn.Sequential(nn.Linear(width, self.hidden_size), *blocks, nn.LayerNorm(self.hidden_size))

    def forward(self, observation: Tree[Tensor]) -> Tensor:
        return self.blocks(self.encoder(observation))
