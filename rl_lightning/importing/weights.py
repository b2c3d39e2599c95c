"""Puts a saved policy's weights into an agent, so that both compute the same from raw observations."""

import math
import re
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from rl_lightning.errors import CheckpointError, SettingError, printable
from rl_lightning.importing.saved_model import Leaf, SavedModel, numbers_in
from rl_lightning.importing.translation import spec
from rl_lightning.networks.actions import DiscreteActions
from rl_lightning.networks.preprocessing import Pixels
from rl_lightning.settings import Settings

_FLAT = spec("rl_lightning.networks.MLP", net_arch=[])
_NATURE_CNN = {"channels": [32, 64, 64], "kernel_sizes": [8, 4, 3], "strides": [4, 2, 1], "channels_last": False}


class Layer(NamedTuple):
    weight: Tensor
    bias: Tensor


class Stack(NamedTuple):
    """One network: the layers of each observation's encoder, of which a flat one has none, and those that follow."""

    encoders: dict[str, list[Layer]]
    layers: list[Layer]

    @property
    def widths(self) -> list[int]:
        return [len(layer.bias) for layer in self.layers[:-1]]


class Weights:
    """A saved policy's networks. Their shapes tell the architecture, whichever release wrote them."""

    def __init__(self, model: SavedModel) -> None:
        self.model, self.leaves, self._read = model, model.observations(), set[str]()
        self.on_policy = model.algorithm in ("PPO", "A2C")
        self.targets: dict[str, list[Stack]] = {}  # by the agent's names for them
        if self.on_policy:
            self.actor, self.critics = self._head("pi", "policy_net", "action_net"), [self._head("vf", "value_net")]
            self._layers("features_extractor.")  # which is the actor's under another name
        elif model.algorithm == "DQN":
            self.actor, self.critics = self._stack("q_net", "q_net."), []
            self.targets["q_target"] = [self._stack("q_net_target", "q_net.")]
        else:
            self.actor, self.critics = self._stack("actor", "latent_pi.", "mu."), self._critics("critic")
            self.targets["critics_target"] = self._critics("critic_target")
            if model.algorithm != "SAC":
                self.targets["actor_target"] = [self._stack("actor_target", "mu.")]
        self._deviation_layer = self._layers("actor.log_std.")
        if unknown := sorted(model.weights.keys() - self._read - {"log_std", "actor.log_std"}):
            raise CheckpointError(
                f"The policy in {model.path} has weights that the built-in policies have not, such as "
                f"{printable(unknown[0]):.100}, so it cannot be imported."
            )

    def _layers(self, *prefixes: str) -> list[Layer]:
        weights = self.model.weights
        names = [key for start in prefixes for key in weights if key.startswith(start) and key.endswith(".weight")]
        pairs = [(name, name.removesuffix("weight") + "bias") for name in names if weights[name].ndim > 1]
        self._read.update(name for pair in pairs for name in pair)
        return [Layer(weights[weight], weights[bias]) for weight, bias in pairs]

    def _encoders(self, prefix: str) -> dict[str, list[Layer]]:
        starts = {key: f"{prefix}extractors.{key}." if key else prefix for key in self.leaves}
        return {key: self._layers(f"{start}cnn.", f"{start}linear.") for key, start in starts.items()}

    def _stack(self, owner: str, *parts: str) -> Stack:
        layers = self._layers(*(f"{owner}.{part}" for part in parts))
        return Stack(self._encoders(f"{owner}.features_extractor."), layers)

    def _critics(self, owner: str) -> list[Stack]:
        names = {found[1] for key in self.model.weights if (found := re.match(rf"{owner}\.(qf\d+\.)", key))}
        return [self._stack(owner, f"qf{i}.") for i in range(len(names))]

    def _head(self, role: str, hidden: str, last: str = "value_net") -> Stack:
        """Before its release 1.8, actor and critic could share hidden layers. Here each gets a copy of them."""
        has_own = any(key.startswith(f"{role}_features_extractor.") for key in self.model.weights)
        layers = self._layers("mlp_extractor.shared_net.", f"mlp_extractor.{hidden}.", f"{last}.")
        return Stack(self._encoders(f"{role}_features_extractor." if has_own else "features_extractor."), layers)

    def architecture(self) -> Settings:
        """The settings that give an agent these shapes."""
        encoders = {}
        for key, layers in self.actor.encoders.items():
            if layers:
                encoders[key] = spec("rl_lightning.networks.CNN", **_NATURE_CNN, features_dim=len(layers[-1].bias))
            elif self.leaves[key].has_bytes:  # which by default would get convolutions
                encoders[key] = _FLAT
        per_key = spec("rl_lightning.networks.PerKey", keys=list(self.leaves), encoders=encoders)
        chosen = {"network": encoders.get("") if "" in self.leaves else per_key, "net_arch": self.actor.widths}
        if self.critics:
            chosen["critic_net_arch"] = self.critics[0].widths
        return chosen | ({"n_critics": len(self.critics)} if self.model.algorithm in ("SAC", "TD3") else {})

    @torch.no_grad()
    def put_into(self, agent: Any, policy_kwargs: Settings) -> None:
        self._require_same_actions(agent.action_space)
        if agent.policy.observations.leaves.keys() != self.leaves.keys():
            raise self._misfit(
                "the observations",
                list(self.leaves) if "" not in self.leaves else "of one array",
                agent.observation_space,
            )
        self._scales, self._sizes = self._input_scales(agent, policy_kwargs.get("normalize_images", True))
        policy, (*hidden, last) = agent.policy, self.actor.layers
        log_std = self.model.weights.get("log_std", self.model.weights.get("actor.log_std"))
        if log_std is not None and policy_kwargs.get("use_expln") and log_std.ndim == 2:
            log_std = torch.where(log_std > 0, log_std.clamp(min=0).log1p().log1p(), log_std)
        if self._deviation_layer:
            last = Layer(*map(torch.cat, zip(last, *self._deviation_layer, strict=True)))
        elif self.on_policy and isinstance(policy.actions, DiscreteActions):
            last = _padded_logits(last, policy.actions)
        elif self.on_policy and log_std is not None and not policy.head.squash:
            # They act in the environment's scale there, and here in [-1, 1].
            centre, radius = map(torch.from_numpy, policy.actions.centre_and_radius)
            last, log_std = Layer(last.weight / radius[:, None], (last.bias - centre) / radius), log_std - radius.log()
        self._fill(policy.network, [Stack(self.actor.encoders, [*hidden, last])])
        if log_std is not None:
            policy.head.log_std.copy_(log_std)
        if self.critics:
            self._fill(agent.critic if self.on_policy else agent.critics, self.critics)
        for name, stacks in self.targets.items():
            self._fill(getattr(agent, name), stacks)
        if "log_ent_coef" in self.model.variables:
            agent.log_temperature.copy_(self.model.variables["log_ent_coef"].squeeze())

    def _misfit(self, what: str, theirs: object, ours: object, advice: str = "") -> SettingError:
        return SettingError(
            f"The model in {self.model.path} has {what} {printable(theirs):.200}, and the environment has {ours}. "
            f"Give the environment, with the wrappers, that it was trained on.{advice}"
        )

    def _require_same_actions(self, space: spaces.Space) -> None:
        kind, saved = self.model.actions()
        names = [name for name in ("n", "nvec", "low", "high") if name in saved]
        if np.any(getattr(space, "start", 0)):
            raise SettingError(
                f"Stable-Baselines3 ignores the start of {space}, so the agent's actions would be shifted against the "
                "model's. Declare the actions as starting from 0, which is what the model was trained to give."
            )
        same = kind == type(space).__name__ and all(
            "..." in str(saved[name]) or _are_close(numbers_in(saved[name]), np.ravel(getattr(space, name)))
            for name in names
        )
        if not same:
            raise self._misfit("the actions", f"{kind}({', '.join(str(saved[name]) for name in names)})", space)

    def _input_scales(self, agent: Any, divides: bool) -> tuple[dict[str, float], dict[str, int]]:
        """For each observation: its inputs there over its inputs here, and their number."""
        preprocess, scales, sizes = agent.policy.preprocess, {}, {}
        steps = dict(zip(preprocess.keys, preprocess.steps, strict=True))
        for key, leaf in self.leaves.items():
            own, step = agent.policy.observations.leaves[key], steps[key]
            if not _reads_alike(leaf, own, step):
                stacked = leaf.shape and own.shape and math.prod(leaf.shape) / math.prod(own.shape)
                advice = (
                    f" For VecFrameStack, add --wrappers '[{{class_path: gymnasium.wrappers.FrameStackObservation, "
                    f"init_args: {{stack_size: {stacked:.0f}, padding_type: zero}}}}]'."
                    if stacked and stacked > 1 and stacked.is_integer()
                    else ""
                )
                raise self._misfit(f"the observations {key}".strip(), f"{leaf.kind} {leaf.shape or ''}", own, advice)
            scales[key] = (255 if isinstance(step, Pixels) else 1) / (255 if leaf.is_image and divides else 1)
            sizes[key] = math.prod(step.space.shape)
        return scales, sizes

    def _fill(self, network: nn.Module, stacks: list[Stack]) -> None:
        """The stacks of several critics have one encoder."""
        layers, columns = [], []
        for key, own in stacks[0].encoders.items():
            layers += [Layer(own[0].weight * self._scales[key], own[0].bias), *own[1:]] if own else []
            columns += [1.0] * len(own[-1].bias) if own else [self._scales[key]] * self._sizes[key]
        for first, *rest in (stack.layers for stack in stacks):
            factors = torch.tensor([*columns, *[1.0] * first.weight.shape[1]], dtype=torch.float64)
            layers += [Layer(first.weight * factors[: first.weight.shape[1]], first.bias), *rest]
        modules = [each for each in network.modules() if isinstance(each, nn.Linear | nn.Conv2d)]
        theirs, ours = ([list(each.weight.shape) for each in side] for side in (layers, modules))
        if theirs != ours:
            raise self._misfit("layers of the shapes", theirs, f"spaces that need {ours}")
        for module, layer in zip(modules, layers, strict=True):
            module.load_state_dict(layer._asdict())


def _are_close(first: np.ndarray, second: np.ndarray) -> bool:
    return first.shape == second.shape and np.allclose(first, second, rtol=1e-6)


def _reads_alike(leaf: Leaf, own: Any, step: nn.Module) -> bool:
    """Whether both libraries flatten an observation in the same order. Stacked frames may keep their own dimension."""
    if leaf.kind != type(own).__name__ or np.any(getattr(own, "start", 0)):
        return False
    if leaf.shape is None:
        return True
    if isinstance(step, Pixels) and (leaf.is_image or step.channels_last):
        return leaf.is_image and leaf.shape == step.space.shape
    return leaf.shape == own.shape or (len(own.shape) == 2 and leaf.shape == (math.prod(own.shape),))


def _padded_logits(layer: Layer, actions: DiscreteActions) -> Layer:
    """Here every choice has as many logits as the widest. A binary one has two, of which the first stays at 0."""
    given = torch.from_numpy(actions.exists.copy())
    if isinstance(actions.space, spaces.MultiBinary):
        given[:, 0] = False
    padded = Layer(*(each.new_zeros(given.numel(), *each.shape[1:]) for each in layer))
    for whole, part in zip(padded, layer, strict=True):
        whole[given.flatten()] = part
    return padded
