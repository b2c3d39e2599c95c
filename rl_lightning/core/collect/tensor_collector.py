"""Collects from a tensor environment or a simulator on the device, and where it can in one kernel with the policy."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_lightning.batch import Batch, map_leaves, named_leaves
from rl_lightning.core.collect import tensor_attributes
from rl_lightning.core.collect.collector import Collector, Episode
from rl_lightning.core.collect.commands import Command
from rl_lightning.core.collect.device_vector import DeviceVectorEnv
from rl_lightning.core.collect.tensor_rules import joined
from rl_lightning.core.collect.tensor_vector import TensorVectorEnv
from rl_lightning.core.compiling.batch_function import BatchFunction
from rl_lightning.core.compiling.kernel import Obstacle
from rl_lightning.core.compiling.products import Products
from rl_lightning.devices import read_together
from rl_lightning.envs.tensor import TensorEnv
from rl_lightning.networks import Policy, nesting
from rl_lightning.networks.policy import in_evaluation_mode
from rl_lightning.state import State

Explore = Callable[..., Tensor]  # from observations, a mask and the step's scheduled numbers to actions
_MOST_UNROLLED = 8  # steps in one kernel. More would gain little, and compile for longer.
_FLAWS = {
    1: ("a non-finite reward", "Keep it finite, and within float32's ±3e38."),
    2: ("an observation that is not finite, or is outside its discrete observation_space", "Correct the observation."),
    3: ("no legal action in its action mask", "End the episode there, or leave one action legal."),
}
_BROKEN_ACTION = 4  # for which the policy is to blame


class TensorCollector(Collector):
    """Adds `rollout`. After one, what a collector holds in NumPy is out of date until it is read."""

    env: DeviceVectorEnv

    def __init__(self, env: DeviceVectorEnv, policy: Policy, device: torch.device) -> None:
        env.to(device)
        super().__init__(env, policy)
        self._policy = policy
        self._unread: list[Tensor] = []  # [steps × n_envs, 4]: reward, whether done, success or −1, and any flaw
        self.compiled: BatchFunction | None = None
        self.obstacle: str | None = None  # to compiling, once one was met
        self._tensors: dict[str, Tensor] | None = None  # of the environment's attributes, until a command comes
        self._advice = ""

    @property
    def _task(self) -> TensorEnv:
        """Only such an environment is compiled."""
        assert isinstance(self.env, TensorVectorEnv)
        return self.env.task

    def compile(self, explore: Explore, agent: torch.nn.Module, products: Products) -> None:
        """From now on, `rollout` runs kernels. `explore` may read any weight of the agent."""
        function = functools.partial(self._traced_steps, explore)
        self.compiled = BatchFunction(function, agent, products, "the environment or the exploration")

    def rollout(self, explore: Explore, steps: int, schedule: dict[str, Tensor]) -> Batch:
        """Steps as tensors [steps × n_envs, ...]. `explore` gets each step's entry of the `schedule` by name."""
        env, length = self.env, next(size for size in range(_MOST_UNROLLED, 0, -1) if steps % size == 0)
        with env.running():
            batch = self._run_compiled(schedule, steps // length, length) if self.compiled else None
            if batch is None:
                parts = []
                for start in range(0, steps, length):
                    own = {name: values[start : start + length] for name, values in schedule.items()}
                    parts.append(self._keep_running(self._steps(explore, env, env.episodes, length, own)))
                batch = joined(parts)
        self._unread.append(batch.pop("report"))
        return batch

    def _run_compiled(self, schedule: dict[str, Tensor], times: int, length: int) -> Batch | None:
        assert self.compiled is not None
        self._tensors = tensor_attributes.tensors(self._task) if self._tensors is None else self._tensors
        fixed = Batch(attributes={path: tensor.detach() for path, tensor in self._tensors.items()})
        try:
            outputs = self.compiled.scan(self.env.episodes, fixed, Batch(schedule=schedule), times, length)
        except Obstacle as obstacle:
            self.compiled, self.obstacle = None, f"{obstacle}{self._advice}"
            return None
        self._advice = ""
        return self._keep_running(outputs)

    def _keep_running(self, outputs: Batch) -> Batch:
        self.env.episodes = Batch({name: outputs.pop(name) for name in self.env.episodes})
        return outputs

    def _traced_steps(self, explore: Explore, inputs: Batch, steps: int) -> Batch:
        """`_steps` on a copy of the environment, whose tensors are inputs, so that they may change between calls."""
        task, given, schedule = copy.copy(self._task), inputs.pop("attributes"), inputs.pop("schedule")
        vars(task).update(tensor_attributes.changed(task, given.get))
        before, streams = tensor_attributes.marks(task), tensor_attributes.global_streams()
        if any(isinstance(value, torch.Generator) for value, _ in before.values()):
            raise Obstacle("the environment has a torch.Generator of its own")
        vars(env := copy.copy(self.env))["task"] = task
        outputs = self._steps(explore, env, inputs, steps, schedule)
        if name := tensor_attributes.first_change(task, before):
            raise Obstacle(f"the environment changes its attribute {name}")
        if tensor_attributes.global_streams() != streams:
            raise Obstacle("the environment draws random numbers outside torch")
        return outputs

    def _steps(self, explore: Explore, env: DeviceVectorEnv, episodes: Batch, steps: int, schedule: State) -> Batch:
        """The steps' fields and `report`, beside those of the episodes that are running afterwards."""
        rules, space, n, rows = env.rules, env.single_action_space, self.n_envs, []
        starts = env.starts(n * steps)  # for whichever episodes end
        with in_evaluation_mode(self._policy):
            for time in range(steps):
                row = Batch(observation=episodes["seen"])
                if "legal" in episodes:
                    row["legal_before"] = episodes["legal"]
                mask = rules.padded(episodes["legal"]) if "legal" in episodes else None
                numbers = {name: each[time] for name, each in schedule.items()}
                row["action"] = explore(rules.within_space(episodes["seen"]), mask, **numbers)
                action = nesting.unflatten(space, named_leaves(self._actions.to_env_tensor(row["action"])))
                episodes, outcome = env.advance(episodes, action, starts.take(slice(time * n, (time + 1) * n)))
                rows.append(Batch(row, **{name: outcome[name] for name in outcome if name not in ("state", "lengths")}))
        if len({"success" in row for row in rows}) > 1:  # a simulator may tell of it only when an episode ends
            rows = [Batch(row, success=row.get("success", torch.zeros_like(row["terminated"]))) for row in rows]
        return Batch(episodes, **self._transitions(joined(rows)))

    def _transitions(self, steps: Batch) -> Batch:
        rules, reward, done = self.env.rules, steps["reward"], steps["terminated"] | steps["truncated"]
        batch = Batch(observation=rules.within_space(steps["observation"]))
        batch.update({name: steps[name] for name in ("action", "reward", "terminated", "truncated")})
        batch["next_observation"] = rules.within_space(steps["seen"])
        flaw = torch.where(reward.isfinite(), torch.where(rules.sound(steps["seen"]), 0, 2), 1)
        if "legal" in steps:
            batch.update(action_mask=rules.padded(steps["legal_before"]), next_action_mask=rules.padded(steps["legal"]))
            flaw = torch.where(rules.leaves_a_choice(steps["legal_before"]), flaw, 3)
        flaw = torch.where(steps["action"].reshape(len(reward), -1).isfinite().all(1), flaw, _BROKEN_ACTION)
        flaw = torch.where(rules.sound(steps["observation"]), flaw, 2)
        success = steps["success"].float() if "success" in steps else torch.full_like(reward, -1)
        return Batch(batch, report=torch.stack([reward, done.float(), success, flaw.float()], 1))

    def unread(self) -> list[Tensor]:
        if not self._unread:
            return []
        episodes = self.env.episodes
        mask = [] if self.action_mask is None else [self.env.rules.padded(episodes["legal"])]
        return [torch.cat(self._unread), *named_leaves(episodes["seen"]).values(), *mask, *self.env.unread()]

    def take_in(self, arrived: list[Tensor]) -> None:
        """Finish the rollouts' episodes, and refuse what the environment got wrong."""
        arrays, self._unread = (tensor.numpy() for tensor in arrived), []
        reward, done, success, flaw = next(arrays).reshape(-1, self.n_envs, 4).transpose(2, 0, 1)
        if flaw.any() and flaw[first := tuple(np.argwhere(flaw)[0])] != _BROKEN_ACTION:
            time, i = map(int, first)
            ends = done[:time, i].nonzero()[0]
            self.lengths[i] = time - ends[-1] if len(ends) else self.lengths[i] + time + 1
            raise self._refuse(i, *_FLAWS[int(flaw[first])], None)
        totals, (times, envs) = np.cumsum(reward, 0, np.float64), done.nonzero()
        # What is to be added to a sum, and to a count, from the first of these steps on.
        earned, taken = self.returns.tolist(), self.lengths.tolist()
        columns = times + 1, envs, totals[times, envs], success[times, envs]
        for time, i, total, won in zip(*(column.tolist() for column in columns), strict=True):
            self.finished.append(Episode(i, earned[i] + total, taken[i] + time, None if won < 0 else bool(won)))
            earned[i], taken[i] = -total, -time
        self.returns, self.lengths = totals[-1] + earned, np.array(taken) + len(totals)
        self.observation = map_leaves(lambda _: next(arrays).copy(), self.env.episodes["seen"])
        if self.action_mask is not None:
            self.action_mask = next(arrays)
        if rest := len(list(arrays)):
            self.env.take_in(arrived[-rest:])

    def cap_episodes(self, steps: int | None) -> None:
        self.env.cap_episodes(steps)

    def carry_out(self, command: Command) -> list[Any]:
        read_together(self)
        results = super().carry_out(command)
        if command.kind != "get" and self.compiled is not None:
            self._tensors = None
            if command.kind == "call" or not isinstance(getattr(self._task, command.name), Tensor):
                self._advice = f" (make {command.name if command.kind == 'set' else 'it'} a tensor)"
                self.compiled.recheck()
        return results

    def state_dict(self, recorded: bool) -> State:
        read_together(self)
        return super().state_dict(recorded) | {"obstacle": self.obstacle}

    def resume(self, state: State, seed: int, recorded: bool, commands: Sequence[Command] = ()) -> np.ndarray:
        self.obstacle = state.get("obstacle")
        return super().resume(state, seed, recorded, commands)
