"""The policy of a team, in which each agent acts on its own observation."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import ArrayLike
from torch import Tensor, nn

from rl_lightning.batch import Mask, Observation, Tree, batch_size, named_leaves
from rl_lightning.errors import SettingError
from rl_lightning.networks import nesting
from rl_lightning.networks.carrying_policy import CarryingPolicy
from rl_lightning.networks.models import Features, Network
from rl_lightning.networks.numpy_views import Step, numpy_forward
from rl_lightning.networks.observations import newest
from rl_lightning.networks.policy import NetworkPolicy
from rl_lightning.networks.roster import ALIVE, Roster
from rl_lightning.networks.team_head import TeamHead


class _Identity(nn.Module):
    """Appends the one-hot vector by which shared layers know an agent."""

    code: Tensor

    def __init__(self, place: int, members: int) -> None:
        super().__init__()
        self.register_buffer("code", torch.eye(members)[place : place + 1].clone())

    def forward(self, features: Tensor) -> Tensor:
        return torch.cat([features, self.code.expand(features.shape[0], -1)], 1)


class MemberPolicy(NetworkPolicy):
    """One agent of a team. Unless it is given a mask, it follows the one in its observation, as it does in the team."""

    @property
    def masks_itself(self) -> bool:
        """Whether `forward` needs no mask beside the observation."""
        return "action_mask" in self.observations.leaves and isinstance(self.actions.space, spaces.Discrete)

    def _act_on(self, observation: Observation, action_mask: Mask, *args: Any) -> Any:
        if action_mask is None and (own := named_leaves(observation).get("action_mask")) is not None:
            action_mask = self.actions.convert_mask(own, len(own))
        return super()._act_on(observation, action_mask, *args)

    def forward(self, observation: Tree[Tensor], action_mask: Tensor | None = None, *carried: Tensor) -> Any:
        if action_mask is None and self.masks_itself:
            action_mask = named_leaves(newest(observation, self.history))["action_mask"] > 0
        return super().forward(observation, action_mask, *carried)


class CarryingMemberPolicy(MemberPolicy, CarryingPolicy):
    """One that carries a state."""


class TeamPolicy(NetworkPolicy):
    """All agents' policies, side by side. `member` gives one of them alone."""

    head: TeamHead

    @property
    def roster(self) -> Roster:
        return self.head.roster

    def _in_numpy(self) -> tuple[Step, int] | None:
        team: Any = self
        encoder, layers, groups = team.network.features.encoder, team.network.layers, self.roster.groups
        encoders = [numpy_forward(*pair) for pair in zip(team.preprocess.steps, encoder.encoders, strict=False)]
        stacks = [numpy_forward(each) for each in layers]
        hooked = any(each._forward_hooks or each._forward_pre_hooks for each in self.modules())
        if hooked or len(found := [each for each in (*encoders, *stacks) if each]) < 2 * len(groups):
            return None

        def forward(observation: dict[str, np.ndarray]) -> np.ndarray:
            n = len(observation[ALIVE])
            outputs = np.zeros((n, len(self.roster), self.head.size), np.float32)
            for group, (encode, _), (finish, _) in zip(groups, found, found[len(groups) :], strict=False):
                views = {
                    leaf: np.concatenate([observation[key] for key in keys]) for leaf, keys in group.sources.items()
                }
                features = encode(views.get("", views)) * observation[ALIVE][:, group.members].T.reshape(-1, 1)
                if (size := len(group.members)) > 1:
                    features = np.concatenate([features, np.eye(size, dtype=np.float32).repeat(n, 0)], 1)
                own = finish(features).reshape(size, n, -1)
                outputs[:, group.members, : own.shape[2]] = own.swapaxes(0, 1)
            return outputs

        return forward, min(largest for _, largest in found) // max(len(group.members) for group in groups)

    def member(self, agent: str | int) -> MemberPolicy:
        """A copy of one agent's policy, which takes that agent's observation and gives its action."""
        g, place = self.roster.place(self.roster.position(agent))
        team: Any = copy.deepcopy(self).cpu()
        group, preprocess = self.roster.groups[g], team.preprocess.steps[g]
        features = Features(team.network.features.encoder.encoders[g], preprocess.space, self.history)
        with torch.random.fork_rng(devices=[]):
            network = Network(features, [], "relu", 1)
        identity = [_Identity(place, size)] if (size := len(group.members)) > 1 else []
        network.layers = nn.Sequential(*identity, *team.network.layers[g])
        kind = CarryingMemberPolicy if features.state_size else MemberPolicy
        return kind(
            group.observations.space, group.actions.space, preprocess, network, team.head.heads[g], self.history
        )

    def exportable(self) -> nn.Module:
        raise SettingError(
            f"Each agent's policy is exported alone. Give member (--member), one of {self.roster.names}."
        )

    def act(
        self,
        observation: Any,
        *,
        action_mask: Any = None,
        episode_start: ArrayLike = False,
        deterministic: bool = True,
    ) -> Any:
        """The agents' actions for their raw observations, in the same form: a dictionary by agent, or a tuple.

        Args:
            observation: As the environment gives it, or a batch of those. An agent that a dictionary leaves out
                counts as absent, and a recurrent one then forgets its past.
            action_mask: The legal actions by agent, or the infos that hold them. Default: each observation's own.
            episode_start: Clears what recurrent agents remember: one flag, or one for each row.
            deterministic: Take the best actions instead of sampling them.
        """
        roster, given = self.roster, self._by_agent(observation)
        views, batched = self._convert(given)
        n = batch_size(next(iter(views.values())))
        team: Any = {key: np.stack([blank] * n) for key, blank in self._blanks().items()}
        for position, view in views.items():
            g, place = roster.place(position)
            team |= {keys[place]: named_leaves(view)[leaf] for leaf, keys in roster.groups[g].sources.items()}
            team[ALIVE][:, position] = 1
        action = self._act_on(team, self._mask(action_mask, views, n), episode_start, deterministic, batched)
        if not self._is_by_name(observation[0] if isinstance(observation, list) else observation):
            return action
        if nesting.children(self.actions.space):
            return {agent: action[roster.keys[roster.position(agent)]] for agent in given}
        whole = not isinstance(self.actions.space, spaces.MultiDiscrete)
        return {agent: action if whole else action[..., roster.position(agent)][()] for agent in given}

    def _blanks(self) -> dict[str, np.ndarray]:
        zeros, leaves = named_leaves(self.observations.zeros()), self.observations.leaves
        return {key: zeros[key] + np.asarray(getattr(leaves[key], "start", 0), zeros[key].dtype) for key in zeros}

    def _is_by_name(self, observation: Any) -> bool:
        roster = self.roster
        return isinstance(observation, Mapping) and (roster.own_views or observation.keys() <= set(roster.names))

    def _by_agent(self, observation: Any) -> dict[Any, Any]:
        """Each agent's observation, or its batch of them."""
        roster = self.roster
        if self._is_by_name(observation):
            return dict(observation)
        listed = isinstance(observation, list) and len(observation) > 0
        if listed and self._is_by_name(observation[0]) and isinstance(roster.observation_space, spaces.Dict):
            if any(not isinstance(each, Mapping) or each.keys() != observation[0].keys() for each in observation):
                raise SettingError("Each observation of a batch must have the same agents.")
            return {agent: [each[agent] for each in observation] for agent in observation[0]}
        if not roster.own_views:
            return dict.fromkeys(roster.keys, observation)
        if listed and all(isinstance(each, tuple) and len(each) == len(roster) for each in observation):
            observation = tuple(map(list, zip(*observation, strict=True)))
        if not isinstance(observation, tuple | list | np.ndarray) or len(observation) != len(roster):
            raise SettingError(f"Expected an observation for each of {roster.names}, not {observation!r:.200}.")
        return dict(zip(roster.keys, observation, strict=True))

    def _convert(self, given: dict[Any, Any]) -> tuple[dict[int, Observation], bool]:
        """The observations by position, each as a batch in the library's form, and whether they came as batches."""
        roster, views, forms = self.roster, {}, set()
        for agent, raw in given.items():
            position = roster.position(agent)
            try:
                view, batched = roster.groups[roster.place(position)[0]].observations.convert_checked(raw)
            except SettingError as error:
                raise SettingError(f"{roster.names[position]}: {error}") from None
            views[position] = view
            forms.add((batched, batch_size(view)))
        if len(forms) != 1:
            raise SettingError("Give one observation for each agent that acts, or batches of one size.")
        first, *others = map(named_leaves, views.values())
        if not roster.own_views and not all(np.array_equal(first[key], each[key]) for each in others for key in first):
            raise SettingError("These agents share one observation, and were given different ones.")
        return views, forms.pop()[0]

    def _mask(self, given: Any, views: dict[int, Observation], n: int) -> Mask:
        roster = self.roster
        if given is not None and not isinstance(given, Mapping):
            return self.actions.convert_mask(given, n)
        masks = {i: own for i, view in views.items() if (own := named_leaves(view).get("action_mask")) is not None}
        for agent, mask in (given or {}).items():
            space = roster.groups[roster.place(position := roster.position(agent))[0]].actions.space
            is_info = isinstance(mask, Mapping) and ("action_mask" in mask or not isinstance(space, spaces.Dict))
            if (mask := mask.get("action_mask") if is_info else mask) is not None:
                masks[position] = mask
        if not (masks := {position: mask for position, mask in masks.items() if position in views}):
            return None
        exists = self.actions.maskable.exists
        joint = np.stack([exists.reshape(-1, exists.shape[-1])] * n)
        for position, mask in masks.items():
            g, place = roster.place(position)
            own = roster.groups[g].actions.convert_mask(mask, n)
            joint[:, roster.groups[g].choices[place], : own.shape[-1]] = own.reshape(n, -1, own.shape[-1])
        return joint.reshape(n, *exists.shape)


class CarryingTeamPolicy(TeamPolicy, CarryingPolicy):
    """A team whose agents each carry a state."""
