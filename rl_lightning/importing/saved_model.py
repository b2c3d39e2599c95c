"""Reads the zip file that Stable-Baselines3 saves, without running anything that is in it.

Beside each pickled value, its JSON has the object's attributes as text. The few numbers that are only in a pickle are
found by listing its instructions, which `pickletools` does without carrying them out.
"""

import base64
import io
import json
import pickle
import pickletools
import re
import zipfile
import zlib
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rl_lightning.errors import CheckpointError, printable
from rl_lightning.files import Location, reason
from rl_lightning.importing.translation import A_FUNCTION
from rl_lightning.settings import Settings

_MOST_BYTES = {"data": 2**28, "policy.pth": 2**32, "pytorch_variables.pth": 2**20}  # unpacked
_PICKLE = ":serialized:"
_FAMILIES = {"common": "PPO", "dqn": "DQN", "sac": "SAC", "td3": "TD3"}
_ENTRY = re.compile(r"""['"]([^'"]+)['"][:,] (Box|Discrete|MultiDiscrete|MultiBinary)\(""")
_BOX = re.compile(r"(.*), \(([\d, ]*)\), (\w+)\)", re.DOTALL)
# Of a model's attributes, those that its constructor took.
_SETTINGS = (
    "n_envs learning_rate gamma n_steps batch_size n_epochs gae_lambda clip_range clip_range_vf normalize_advantage "
    "ent_coef vf_coef max_grad_norm target_kl use_sde sde_sample_freq use_sde_at_warmup buffer_size learning_starts "
    "tau train_freq gradient_steps target_update_interval target_entropy exploration_fraction exploration_initial_eps "
    "exploration_final_eps policy_delay target_policy_noise target_noise_clip policy_kwargs replay_buffer_kwargs"
)


class Leaf(NamedTuple):
    """What a model's file tells of an observation, or of one entry of a Dict. An image's channels come first."""

    kind: str
    shape: tuple[int, ...] | None  # of a Box
    has_bytes: bool = False
    is_image: bool = False


class SavedModel:
    """A model's `algorithm`, its `weights`, its attributes as `data`, and `notes` on what had to be assumed."""

    def __init__(self, path: Location) -> None:
        self.path, self.notes = path, list[str]()
        try:
            with path.open("rb") as file, zipfile.ZipFile(file) as archive:
                self.data: Settings = dict(json.loads(self._member(archive, "data")))
                self.weights = self._tensors(archive, "policy.pth")
                has_variables = "pytorch_variables.pth" in archive.namelist()
                self.variables = self._tensors(archive, "pytorch_variables.pth") if has_variables else {}
        except FileNotFoundError:
            raise CheckpointError(f"There is no file at {path}.") from None
        except CheckpointError:
            raise
        except pickle.UnpicklingError:
            raise CheckpointError(f"The weights in {path} hold more than tensors, so they are not opened.") from None
        except (OSError, ValueError, TypeError, RuntimeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            cause = reason(error).partition("\n")[0]
            raise CheckpointError(f"Cannot read {path} as a model of Stable-Baselines3: {cause:.200}.") from None
        self.algorithm = self._find_algorithm()

    def _member(self, archive: zipfile.ZipFile, name: str) -> bytes:
        if name not in archive.namelist():
            inner = [each for each in archive.namelist() if each.endswith((".zip", "/policy.pth"))]
            hint = f" It holds {printable(inner[0]):.100}, so give the file that `model.save` wrote." if inner else ""
            raise CheckpointError(f"{self.path} is no model of Stable-Baselines3: it has no {name}.{hint}")
        if (size := archive.getinfo(name).file_size) > _MOST_BYTES[name]:
            raise CheckpointError(f"{name} in {self.path} has {size:,} bytes, and may have {_MOST_BYTES[name]:,}.")
        return archive.read(name)

    def _tensors(self, archive: zipfile.ZipFile, name: str) -> dict[str, Tensor]:
        found = dict(torch.load(io.BytesIO(self._member(archive, name)), "cpu", weights_only=True) or {})
        return {key: value.detach().double() for key, value in found.items() if isinstance(value, Tensor)}

    def _find_algorithm(self) -> str:
        module = str(self._attributes("policy_class").get("__module__"))
        found = re.fullmatch(r"stable_baselines3\.(common|dqn|sac|td3)\.policies", module)
        if found is None:
            raise CheckpointError(
                f"The policy in {self.path} comes from {printable(module):.100}. Only the policies of "
                "Stable-Baselines3's own PPO, A2C, DQN, SAC, TD3 and DDPG can be imported."
            )
        algorithm = _FAMILIES[found[1]]
        if algorithm == "PPO" and "n_epochs" not in self.data:
            if "cg_max_steps" in self.data:
                raise CheckpointError(f"{self.path} holds a TRPO, which this library does not have.")
            return "A2C"
        plain = self.data.get("policy_delay") == 1 and not self.data.get("target_noise_clip")
        return "DDPG" if algorithm == "TD3" and plain and "critic.qf1.0.weight" not in self.weights else algorithm

    def _attributes(self, name: str) -> Settings:
        value = self.data.get(name)
        return {key: item for key, item in value.items() if not key.startswith(":")} if isinstance(value, dict) else {}

    def _constants(self, name: str) -> list[Any]:
        """The numbers, texts and bytes in a value's pickle."""
        literal = ("BININT", "BININT1", "BININT2", "BINFLOAT", "SHORT_BINUNICODE", "BINUNICODE", "SHORT_BINBYTES")
        listing = pickletools.genops(base64.b64decode(self.data[name][_PICKLE]))
        return [argument for instruction, argument, _ in listing if instruction.name in literal]

    def _numpy_number(self, name: str) -> float:
        """Its pickle has its type's code and its bytes."""
        constants = self._constants(name)
        code = next(each for each in constants if isinstance(each, str) and re.fullmatch(r"[biuf]\d", each))
        return np.frombuffer(next(each for each in constants if isinstance(each, bytes)), code).item()

    def _noise(self) -> Settings:
        """A `VectorizedActionNoise` shows only the mean and the sigma of the noise inside it."""
        own = self._attributes("action_noise")
        kind = self.data["action_noise"][":type:"] + str(own.get("_base_noise", ""))
        printed = dict(re.findall(r"(mu|sigma)=(\[.*?\])", kind, re.DOTALL))
        mean, sigma = (numbers_in(printed.get(name) or own.get(f"_{name}", 0)) for name in ("mu", "sigma"))
        given: Settings = {"noise_type": kind, "noise_std": sigma.tolist() if np.ptp(sigma) else float(sigma[0])}
        if "OrnsteinUhlenbeck" in kind:
            constants = self._constants("action_noise")
            drift = {name: constants[constants.index(f"_{name}") + 1] for name in ("theta", "dt")}
            given |= {"noise_type": "ornstein-uhlenbeck", "noise_kwargs": drift}
        return given | ({"noise_mean": mean.tolist()} if mean.any() else {})

    def _schedule(self, name: str) -> float | list[float] | str:
        """A number or `[start, end]` if it is constant or a straight line over the whole run, and otherwise a word."""
        constants = self._constants(name)
        texts = " ".join(each for each in constants if isinstance(each, str))
        numbers = [each for each in constants if isinstance(each, float)]
        if len(numbers) == 1 and re.search(r"\b(ConstantSchedule|constant_fn)\b", texts):
            return numbers[0]
        if len(numbers) == 1 and re.search(r"\b(SimpleLinearSchedule|linear_schedule)\b", texts):
            if "SimpleLinearSchedule" not in texts:  # the Zoo's class, whose meaning is certain
                self.notes.append(
                    f"{name}: the function linear_schedule is taken to fall from {numbers[0]:g} to 0, as the one in "
                    "Stable-Baselines3's manual does."
                )
            return [numbers[0], 0.0]
        own = self._attributes(name)
        line = re.search(r"LinearSchedule\(start=(\S+), end=(\S+), end_fraction=1(\.0)?\)", str(own))
        if own.get("end_fraction") == 1:
            return [own["start"], own["end"]]
        return [float(line[1]), float(line[2])] if line else A_FUNCTION

    def arguments(self) -> Settings:
        """What its constructor was given, with the keys and forms of an entry of the RL Zoo."""
        given = {name: self.data[name] for name in _SETTINGS.split() if name in self.data}
        for name, value in given.items():
            if name.endswith("_kwargs"):
                given[name] = self._attributes(name)
            elif name == "train_freq" and isinstance(value, dict):
                constants = self._constants(name)
                steps = next(each for each in constants if isinstance(each, int))
                given[name] = [steps, "episode" if "episode" in constants else "step"]
            elif isinstance(value, dict) and "numpy" in value[":type:"]:
                given[name] = self._numpy_number(name)
            elif isinstance(value, dict):
                given[name] = self._schedule(name)
        if ".her." in self._attributes("replay_buffer_class").get("__module__", ""):
            given["replay_buffer_class"] = "HerReplayBuffer"
        if self._attributes("action_noise"):
            given |= self._noise()
        return given | ({"n_timesteps": budget} if (budget := self.data.get("_total_timesteps")) else {})

    def observations(self) -> dict[str, Leaf]:
        """By their keys, in the order in which the policy joins them. The key of a lone one is empty."""
        space = self._attributes("observation_space")
        if "spaces" not in space:
            kind = re.findall(r"\w+", self.data["observation_space"][":type:"])[-1]
            if kind != "Box":
                return {"": Leaf(kind, None)}
            shape, has_bytes = tuple(space.get("_shape") or space.get("shape", ())), space["dtype"] == "uint8"
            whole_range = not numbers_in(space["low"]).any() and bool((numbers_in(space["high"]) == 255).all())
            return {"": Leaf(kind, shape, has_bytes, has_bytes and whole_range and len(shape) == 3)}
        _, *parts = _ENTRY.split(space["spaces"])
        leaves = {}
        for key, kind, rest in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
            leaves[key] = Leaf(kind, None)
            if kind == "Box" and (box := _BOX.match(rest)):
                shape, has_bytes = tuple(map(int, re.findall(r"\d+", box[2]))), box[3] == "uint8"
                whole_range = set(numbers_in(box[1])) == {0, 255}
                leaves[key] = Leaf(kind, shape, has_bytes, has_bytes and whole_range and len(shape) == 3)
        return leaves

    def actions(self) -> tuple[str, Settings]:
        """The kind of the action space, and its attributes as text."""
        return re.findall(r"\w+", self.data["action_space"][":type:"])[-1], self._attributes("action_space")

    @property
    def saw_normalized_observations(self) -> bool | None:
        """Whether it was trained inside a `VecNormalize`. An off-policy model's file does not tell."""
        on_policy, has_trained = self.algorithm in ("PPO", "A2C"), bool(self.data.get("num_timesteps"))
        return self.data.get("_last_original_obs") is not None if on_policy and has_trained else None


def numbers_in(text: Any) -> np.ndarray:
    """Those of a printed array."""
    return np.array(re.findall(r"-?(?:inf|\d+\.?\d*(?:e[-+]?\d+)?)", str(text)), float)
