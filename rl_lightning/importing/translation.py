"""From the arguments of a model of Stable-Baselines3, as an entry of the RL Zoo gives them, to an agent's settings."""

import re
from importlib import import_module
from typing import Any

import torch

from rl_lightning import settings
from rl_lightning.errors import SettingError
from rl_lightning.networks.encoders import ACTIVATIONS
from rl_lightning.settings import Settings

A_FUNCTION = "a function"  # stands for a schedule that is not a straight line
_RENAMED = {"n_timesteps": "total_timesteps"}
_WITHOUT_EFFECT = {"verbose", "device", "tensorboard_log", "stats_window_size", "optimize_memory_usage"}
_WITHOUT_EFFECT |= {"copy_info_dict", "online_sampling", "max_episode_length"}
# What an agent does that has no such setting.
_AS_HERE = {"full_std": True, "use_expln": False, "clip_mean": 2.0, "normalize_images": True, "batch_norm": True}
_AS_HERE |= {"handle_timeout_termination": True, "use_sde": False, "sde_sample_freq": -1, "normalize_rewards": False}
# The hidden layers after a CnnPolicy's convolutions, where they are not the algorithm's usual ones.
_AFTER_CONVOLUTIONS = {"PPO": [], "A2C": [], "DQN": [], "QRDQN": [], "TD3": [256, 256], "DDPG": [256, 256]}


def spec(class_path: str, **init_args: Any) -> Settings:
    """A part as a config file gives it."""
    return {"class_path": class_path, **({"init_args": init_args} if init_args else {})}


def last_name(value: Any) -> str:
    """`ReLU`, of `nn.ReLU` or of the class as Python prints it."""
    return ["", *re.findall(r"\w+", str(value))][-1]


def activation_named(value: Any) -> str | None:
    known = {layer.__name__: name for name, layer in ACTIVATIONS.items()}
    return known.get(last_name(value)) if re.search(r"\bnn\.", str(value)) else None


class Translation:
    """The agent's `settings`, and `notes` with a sentence for each argument that has no exact counterpart.

    Where a default differs between the libraries, the settings state that of Stable-Baselines3.
    """

    def __init__(self, algorithm: str, arguments: Settings) -> None:
        self.algorithm, self.cls = (
            algorithm,
            getattr(import_module(f"rl_lightning.agents.{algorithm.lower()}"), algorithm),
        )
        self._known = settings.parameters(self.cls.__mro__)
        self.settings: Settings = {}
        self.notes: list[str] = []
        self._left = dict(arguments)
        for name in ("policy_kwargs", "replay_buffer_kwargs"):
            if not isinstance(inner := self._left.pop(name, None) or {}, dict):
                raise SettingError(f"{name} must be a dictionary, not {inner!r:.100}.")
            self._left |= inner
        for step in (self._networks, self._recurrence, self._optimizer, self._replay, self._exploration):
            step()
        for name, value in self._left.items():
            if name not in _WITHOUT_EFFECT:
                self.set(_RENAMED.get(name, name), value)

    def lacks(self, name: str, value: Any, instead: str = "It is left out.") -> None:
        self.notes.append(f"{name}: {' '.join(str(value).split()):.200} has no counterpart. {instead}")

    def set(self, name: str, value: Any) -> None:
        """Take a setting over, if the agent has one of that name which can hold the value."""
        if isinstance(value, str) and (line := re.fullmatch(r"lin_(\d[\d.]*(e[-+]?\d+)?)", value)):
            value = [float(line[1]), 0.0]
        if name not in self._known:
            if value is not None and (name, value) not in _AS_HERE.items():
                self.lacks(name, value)
            return
        try:
            self.cls.checked_settings((), {name: value})
        except SettingError:
            line = f" For a straight line, set {name} to [start, end]." * (value == A_FUNCTION)
            shown = repr(value) if isinstance(value, str) and not line else value
            self.lacks(name, shown, f"The default, {settings.defaults(self.cls)[name]}, takes its place.{line}")
        else:
            self.settings[name] = value

    def _networks(self) -> None:
        left = self._left
        policy, widths = str(left.pop("policy", "MlpPolicy")), left.pop("net_arch", None)
        if not re.fullmatch("(Mlp|Cnn|MultiInput)(Lstm)?Policy", policy):
            self.lacks("policy", policy, "MlpPolicy takes its place.")
            policy = "MlpPolicy"
        self._is_recurrent = "Lstm" in policy
        if widths is None and policy.startswith("Cnn"):
            widths = _AFTER_CONVOLUTIONS.get(self.algorithm)
        if isinstance(widths, list) and widths and isinstance(widths[-1], dict):  # an older form, with shared layers
            widths = {name: [*widths[:-1], *own] for name, own in widths[-1].items()}
        if isinstance(widths, dict):
            self.set("net_arch", widths.get("pi", []))
            self.set("critic_net_arch", widths.get("vf", widths.get("qf", [])))
        elif widths is not None:
            self.set("net_arch", widths)
        if self.algorithm in ("PPO", "A2C") and not policy.startswith("Mlp") and not self._is_recurrent:
            left.setdefault("share_features_extractor", True)
        if (activation := left.pop("activation_fn", None)) is not None:
            self.set("activation", activation_named(activation) or activation)
        inner = left.pop("features_extractor_kwargs", None) or {}
        if policy.startswith("Cnn") and isinstance(inner, dict) and inner.keys() == {"features_dim"}:
            self.settings["network"] = spec("rl_lightning.networks.CNN", **inner)
        elif inner:
            self.lacks("features_extractor_kwargs", inner)

    def _recurrence(self) -> None:
        if not self._is_recurrent:
            return
        left = self._left
        sizes = {"hidden_size": left.pop("lstm_hidden_size", 256), "num_layers": left.pop("n_lstm_layers", 1)}
        encoder = {"encoder": self.settings["network"]} if "network" in self.settings else {}
        self.settings["network"] = spec("rl_lightning.networks.LSTM", **sizes, **encoder)
        left.setdefault("n_steps", 128)
        left.setdefault("batch_size", 128)
        has_own = left.pop("enable_critic_lstm", True)
        if left.pop("shared_lstm", False):
            left["share_features_extractor"] = True
        elif not has_own:
            self.lacks("enable_critic_lstm", False, "The critic has an LSTM of its own.")

    def _optimizer(self) -> None:
        left = self._left
        kind, options = last_name(left.pop("optimizer_class", "")), left.pop("optimizer_kwargs", None)
        if self.algorithm == "A2C":
            uses_rms_prop, eps = left.pop("use_rms_prop", True), left.pop("rms_prop_eps", 1e-5)
            if not kind and uses_rms_prop:
                kind, options = "RMSprop", {"eps": eps}
            elif not kind:
                kind = "Adam"
        if not kind and options is None:
            return
        if kind == "RMSpropTFLike":
            self.lacks("optimizer_class", kind, "torch's own RMSprop takes its place, which adds eps outside the root.")
            kind = "RMSprop"
        if not hasattr(torch.optim, kind := kind or "Adam") or not isinstance(options or {}, dict):
            self.lacks("optimizer_class", f"{kind} with {options}", "The default optimiser takes its place.")
            return
        if options is None and kind == "Adam" and self.algorithm in ("PPO", "A2C"):
            options = {"eps": 1e-5}
        self.settings["optimizer"] = spec(f"torch.optim.{kind}", **options or {})

    def _replay(self) -> None:
        if "buffer_size" not in self._known:
            return
        left, memory = self._left, Settings()
        if (n_steps := left.pop("n_steps", 1)) != 1:
            memory["n_steps"] = n_steps
        if last_name(kind := left.pop("replay_buffer_class", None)) == "HerReplayBuffer":
            memory["hindsight"] = True
            memory |= {name: left.pop(name) for name in ("goal_selection_strategy", "n_sampled_goal") if name in left}
        elif last_name(kind) not in ("None", "ReplayBuffer", "DictReplayBuffer", "NStepReplayBuffer"):
            self.lacks("replay_buffer_class", kind)
        if memory:
            self.settings["memory"] = spec("rl_lightning.ReplayMemory", **memory)
        if isinstance(frequency := left.get("train_freq"), list) and frequency[1:] == ["step"]:
            left["train_freq"] = frequency[0]
        elif isinstance(frequency, list):
            self.lacks("train_freq", frequency, "The agent makes one update for each transition that it collects.")
            left |= {"train_freq": 1, "gradient_steps": -1}

    def _exploration(self) -> None:
        left = self._left
        if left.pop("use_sde_at_warmup", False):
            self.settings["warmup_policy"] = "agent"
        if not left.get("use_sde"):
            left.pop("sde_sample_freq", None)
            if self.algorithm in ("SAC", "TQC", "CrossQ"):
                left.pop("log_std_init", None)  # which has no effect there either
        if left.get("squash_output") and self.algorithm in ("PPO", "A2C"):
            self.notes.append(
                "squash_output: the noise is added after the tanh here, and before it there. Deterministic actions are "
                "the same, but sampled ones spread more near the bounds."
            )
        kind, sigma = str(left.pop("noise_type", None) or "").lower(), left.pop("noise_std", 0.0)
        drift = left.pop("noise_kwargs", {})
        if isinstance(sigma, list) and sigma:
            self.lacks("noise_std", sigma, "Every dimension gets their mean.")
            sigma = sum(sigma) / len(sigma)
        name = "GaussianNoise" if "normal" in kind or not kind else "OrnsteinUhlenbeckNoise" * ("ornstein" in kind)
        if "action_noise" in self._known and name:
            self.settings["action_noise"] = spec(f"rl_lightning.{name}", sigma=sigma if kind else 0.0, **drift)
        elif kind:
            self.lacks("noise_type", kind)
