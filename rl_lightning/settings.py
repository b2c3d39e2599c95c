"""The shared vocabulary: one rule for each setting's name, whichever agent takes it."""

import inspect
import typing
from collections.abc import Iterable, Sequence
from typing import Any

from rl_lightning import checks, parts
from rl_lightning.errors import SettingError, suggest
from rl_lightning.networks.encoders import activation_name, widths

COUNTS = {
    checks.count: "n_envs total_timesteps epoch_timesteps round_timesteps eval_max_steps batch_size buffer_size "
    "train_freq n_steps n_epochs target_update_interval policy_delay n_critics "
    "max_episodes warmup_episodes warmup_max_steps expert_episodes "
    "success_copies visit_threshold space_episodes goal_candidates mixing_episodes "
    "tier_batch_size tier_delay editor_delay abandon_decay_timesteps top_n "
    "n_candidates random_candidates n_instances rescored_candidates rescoring_instances",
    checks.whole(0): "eval_episodes learning_starts critic_warmup_timesteps encoder_timesteps pool_size max_level "
    "eval_video_interval local_candidates",
    checks.whole(-1): "gradient_steps",
}
_OTHERS = {
    checks.fraction: "gamma gae_lambda tau exploration_fraction exploration_initial_eps exploration_final_eps "
    "dropout random_action_share exploration_learning_rate repeat_probability "
    "mover_gamma temperature_fraction abandon_probability epsilon",
    checks.positive: "max_grad_norm target_kl clip_obs initial_temperature final_temperature prior_precision",
    checks.non_negative: "vf_coef target_policy_noise target_noise_clip action_l2 min_obs_std "
    "count_bonus inverse_temperature level_penalty",
    checks.interval: "reward_range",
    checks.number: "log_std_init",
    checks.schedule(checks.non_negative): "learning_rate critic_learning_rate clip_range clip_range_vf",
    checks.flag: "save_memory normalize_observations normalize_rewards normalize_advantage ortho_init double dueling "
    "share_features_extractor baseline cuda_graphs clip_each_tensor squash_output "
    "count_actions range_free keep_solution eval_deterministic path_features",
    checks.mapping: "env_kwargs eval_env_kwargs",
    checks.list_of(lambda name, wrapper: wrapper): "wrappers",
    checks.one_of(True, False, "auto"): "compile",
    activation_name: "activation critic_activation",
    widths: "net_arch critic_net_arch tier_net_arch",
}
_RULES = {name: rule for rule, names in (COUNTS | _OTHERS).items() for name in names.split()}

_ELSEWHERE = {  # Stable-Baselines3's settings that have another place here
    "policy": "The network follows the observation space.",
    "policy_kwargs": "Give net_arch, activation, network or optimizer directly.",
    "activation_fn": "Give activation.",
    "n_steps": "For n-step returns in replay, give memory=ReplayMemory(n_steps=...).",
    "replay_buffer_class": "Give memory=ReplayMemory(...), with hindsight=True for HerReplayBuffer.",
    "seed": "Seed with lightning.seed_everything, or --seed_everything.",
    "device": "That is the Trainer's accelerator.",
    "tensorboard_log": "That is the Trainer's default_root_dir.",
    "verbose": "That is the Trainer's enable_progress_bar.",
}


def advice(name: str, known: Iterable[str]) -> str:
    """A sentence, with a leading space, on what to give in place of an unknown setting; empty if there is none."""
    return f" {_ELSEWHERE[name]}" if name in _ELSEWHERE else suggest(name, known)


class Unsaved:
    """Stands in for a setting that a checkpoint could not hold, and raises if it is needed."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise SettingError(
            f"The checkpoint could not hold {self.name}, which was a lambda, a local definition or a live object. "
            f"Give it again: rl_lightning.load(path, {self.name}=...)."
        )


def parameters(classes: Sequence[type]) -> dict[str, tuple[inspect.Parameter, bool]]:
    """Each setting of a chain of classes, as far as `**kwargs` leads, and whether the library declares it."""
    found: dict[str, tuple[inspect.Parameter, bool]] = {}
    for base in classes:
        if "__init__" not in vars(base):
            continue
        declared = list(inspect.signature(vars(base)["__init__"]).parameters.values())[1:]
        for parameter in declared:
            if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
                found.setdefault(parameter.name, (parameter, base.__module__.startswith("rl_lightning.")))
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in declared):
            break
    return found


def _only_words(annotation: Any) -> tuple[Any, ...]:
    """The options of a setting whose type is a `Literal`, or that or `None`."""
    if typing.get_origin(annotation) is typing.Literal:
        return typing.get_args(annotation)
    kinds = [kind for kind in typing.get_args(annotation) if kind is not type(None)]
    return _only_words(kinds[0]) if typing.get_origin(annotation) is typing.Union and len(kinds) == 1 else ()


def check(classes: Sequence[type], args: tuple[Any, ...], kwargs: dict[str, Any], agent: str) -> dict[str, Any]:
    """The arguments given to an agent's constructor, by name, each checked and in its plain form."""
    known = parameters(classes)
    positional = [name for name, (parameter, _) in known.items() if parameter.kind is not parameter.KEYWORD_ONLY]
    if len(args) > len(positional) or kwargs.keys() & set(positional[: len(args)]):
        hint = f" {_ELSEWHERE['policy']}" if str(args[0]).endswith("Policy") else ""
        raise SettingError(f"{agent} takes only {', '.join(positional)} by position. Name its other settings.{hint}")
    given = dict(zip(positional, args, strict=False)) | kwargs
    for name, value in given.items():
        if name not in known:
            raise SettingError(f"{agent} has no setting {name!r}.{advice(name, known)}")
        parameter, ours = known[name]
        optional = value is None and type(None) in typing.get_args(parameter.annotation)
        a_word = isinstance(value, str) and any(
            value in typing.get_args(k) for k in typing.get_args(parameter.annotation)
        )
        if ours and not optional and name not in _RULES and (words := _only_words(parameter.annotation)):
            given[name] = checks.one_of(*words)(name, value)
        elif ours and name in _RULES and not optional and not a_word and not isinstance(value, Unsaved):
            given[name] = _RULES[name](name, value)
    return given


def plain(classes: Sequence[type], given: dict[str, Any], not_defaulted: set[str]) -> dict[str, Any]:
    """All settings in the form that files hold. Defaults are included, so that a later default changes no old run."""
    defaults = {name: item.default for name, (item, _) in parameters(classes).items() if item.default is not item.empty}
    described = {}
    for name, value in ({k: v for k, v in defaults.items() if k not in not_defaulted} | given).items():
        try:
            described[name] = parts.describe(value)
        except parts.NotStorable:
            described[name] = {"unsaved": type(value).__name__}
    return described


def is_unsaved(value: Any) -> bool:
    """Whether a setting's plain form only marks its absence."""
    return isinstance(value, dict) and set(value) == {"unsaved"}
