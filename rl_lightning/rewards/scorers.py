"""The networks of offline reward models: a state encoder, an action code and a discriminator.

Dropout is an argument here and never a mode, so that no `train()` call can make a frozen reward noisy.
"""

import numpy as np
import torch
import torch.nn.functional as F
from gymnasium import spaces
from torch import Tensor, nn

from rl_lightning import checks
from rl_lightning.batch import Batch, Mask, Observation, Rng, Tree, batch_size
from rl_lightning.errors import SettingError
from rl_lightning.networks import Policy
from rl_lightning.networks.models import mlp
from rl_lightning.rewards import formulas
from rl_lightning.rewards.formulas import Combination
from rl_lightning.rewards.inputs import ActionCode, StateVector
from rl_lightning.state import State

LATENT = 64
_CANDIDATES = 64


class Scorer(Policy):
    """Gives D(s, a). As a policy it takes the action that it scores highest: of all if Discrete, or of 64 draws."""

    levels = 1
    from_own_file = False
    embedding_size: int
    encoder: nn.Module
    discriminator: nn.Module

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space, structure: State) -> None:
        super().__init__(observation_space, action_space)
        self.structure = structure
        self.preprocess = StateVector(self.observations, *structure["normalization"])
        self.code = ActionCode(self.actions, structure["action_table"])

    def encode(self, state: Tensor, dropout: float = 0.0) -> Tensor:
        raise NotImplementedError

    def logits(self, embedding: Tensor, code: Tensor, dropout: float = 0.0) -> Tensor:
        """[batch, levels]."""
        raise NotImplementedError

    def embed(self, observation: Tree[Tensor]) -> Tensor:
        """The embedding of stored observations."""
        return self.encode(self.preprocess(observation)).float()

    def checked(self, combination: Combination | None) -> Combination:
        """The combination of levels to use: the given one, or else the model's own."""
        if combination is None:
            return self.structure["combination"]
        if self.levels == 1:
            raise SettingError("combination needs a MultiLevelGAN, and this reward model has one level.")
        return checks.one_of(*formulas.COMBINATIONS, *range(self.levels))("combination", combination)

    def forward(self, observation: Tree[Tensor], action: Tensor, combination: Combination | None = None) -> Tensor:
        """D [batch]."""
        scores = formulas.probability(self.logits(self.embed(observation), self.code(action)))
        return formulas.combined(scores, self.checked(combination))

    def score(self, observation: Observation, action: np.ndarray, combination: Combination | None = None) -> np.ndarray:
        """D for arrays in the library's own form."""
        device, pairs = self.preprocess.binary.device, Batch(observation=observation, action=action)
        chunks = (pairs.take(slice(i, i + 2048)).to(device) for i in range(0, len(action), 2048))
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            return torch.cat([self(chunk.observation, chunk.action, combination) for chunk in chunks]).numpy()

    def choose(self, observation: Observation, action_mask: Mask, rng: Rng) -> np.ndarray:
        given, chosen = Batch(observation=observation), []
        for i in range(batch_size(observation)):
            mask = None if action_mask is None else action_mask[i]
            if isinstance(self.actions.space, spaces.Discrete):
                options = (self.actions.discrete.exists if mask is None else mask).nonzero()[0]
            else:
                options = self.actions.random(_CANDIDATES, rng or np.random.default_rng(0), mask)
            chosen.append(options[self.score(given.take([i] * len(options)).observation, options).argmax()])
        return np.stack(chosen)


def _through(layers: list[nn.Module], values: Tensor, dropout: float) -> Tensor:
    for layer in layers:
        values = layer(F.dropout(F.leaky_relu(values, 0.2), dropout, dropout > 0))
    return values.float()


class SingleLevelScorer(Scorer):
    """One discriminator over the mean of a VAE, the code of an autoencoder, or the state itself (Li et al., 2020)."""

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space, structure: State) -> None:
        super().__init__(observation_space, action_space, structure)
        self.kind, width = structure["encoder"], self.preprocess.size
        self.embedding_size = width if self.kind == "none" else LATENT
        if self.kind == "vae":
            self.encoder = mlp(width, [98], 2 * LATENT)  # means, then log-variances
        else:
            self.encoder = nn.Identity() if self.kind == "none" else mlp(width, [196], LATENT, "tanh")
        projections = nn.Linear(self.embedding_size, 32), nn.Linear(self.code.size, 100)
        self.discriminator = nn.ModuleList([*projections, nn.Linear(132, 32), nn.Linear(32, 32), nn.Linear(32, 1)])

    def encode(self, state: Tensor, dropout: float = 0.0) -> Tensor:
        if self.kind != "autoencoder":
            return self.encoder(state)[:, : self.embedding_size]
        first, activation, last = self.encoder.children()
        return last(F.dropout(activation(first(state)), dropout, dropout > 0)).tanh()

    def logits(self, embedding: Tensor, code: Tensor, dropout: float = 0.0) -> Tensor:
        of_state, of_action, *layers = self.discriminator.children()
        return _through(layers, torch.cat([of_state(embedding), of_action(code)], -1), dropout)


class MultiLevelScorer(Scorer):
    """An encoder and a discriminator for each of an action's labels (Hou et al., 2021)."""

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space, structure: State) -> None:
        super().__init__(observation_space, action_space, structure)
        self.classes: list[int] = structure["classes"]  # the code is one one-hot label after another
        self.levels, self.embedding_size = len(self.classes), LATENT * len(self.classes)
        self.encoder = nn.ModuleList(mlp(self.preprocess.size, [128], LATENT) for _ in self.classes)
        self.discriminator = nn.ModuleList(
            nn.ModuleList([nn.Linear(n, 32, bias=False), nn.Linear(LATENT + 32, 32), nn.Linear(32, 1)])
            for n in self.classes
        )
        for level in self.discriminator:
            nn.init.normal_(next(level.parameters()))  # as an embedding starts

    def encode(self, state: Tensor, dropout: float = 0.0) -> Tensor:
        return torch.cat([encoder(state) for encoder in self.encoder.children()], -1)

    def logits(self, embedding: Tensor, code: Tensor, dropout: float = 0.0) -> Tensor:
        latents, labels = embedding.split(LATENT, -1), code.split(self.classes, -1)
        logits = []
        for level, latent, label in zip(self.discriminator.children(), latents, labels, strict=True):
            of_label, hidden, last = level.children()
            logits.append(_through([last], hidden(torch.cat([latent, of_label(label).float()], -1)), dropout))
        return torch.cat(logits, -1)


def build_scorer(observation_space: spaces.Space, action_space: spaces.Space, structure: State) -> Scorer:
    """The scorer that a `structure` describes, with new weights."""
    kind = MultiLevelScorer if "classes" in structure else SingleLevelScorer
    return kind(observation_space, action_space, structure)
