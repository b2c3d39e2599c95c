"""How a command that resumes a run differs from the run's saved config, in words."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from rl_lightning import parts, settings, trust
from rl_lightning.cli import arguments, config_files, prerequisites
from rl_lightning.cli.appends import name_of
from rl_lightning.cli.parser import Parser, gated
from rl_lightning.core.bases.agent import Agent
from rl_lightning.core.store import checkpoints
from rl_lightning.errors import Error, SettingError
from rl_lightning.settings import Settings

Difference = tuple[str, Any, Any]  # a setting's dotted name, and two values


def _differences(old: Any, new: Any, key: str = "") -> Iterator[Difference]:
    """The innermost settings in which two configs differ."""
    if isinstance(old, dict) and isinstance(new, dict) and old.get("class_path") == new.get("class_path"):
        for name in old | new:
            yield from _differences(old.get(name), new.get(name), f"{key}.{name}")
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new) and all(map(parts.is_spec, old)):
        for first, second in zip(old, new, strict=True):
            same = name_of(first) == name_of(second)
            yield from _differences(first, second, f"{key}.{name_of(first)}" if same else key)
    elif settings.differ(old, new):
        yield config_files.without_init_args(key.lstrip(".")), old, new


def _brief(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_brief, value))}]"
    return name_of(value) if parts.is_spec(value) else f"{value!s:.60}"


def _listed(found: list[Difference], form: str = "{} {} to {}") -> str:
    return "; ".join(form.format(key.removeprefix("model."), _brief(old), _brief(new)) for key, old, new in found)


def _outside(found: Iterator[Difference], names: list[str]) -> list[Difference]:
    """The differences that lie in none of these settings of the agent."""
    return [each for each in found if not f"{each[0]}.".startswith(tuple(f"model.{name}." for name in names))]


class Changes:
    """Compares the run's options with what the checkpoint alone gives, and with what the command alone gives.

    All three go through the parser, which spells out names and defaults.
    """

    def __init__(self, parser: Parser, request: arguments.Request, options: Settings, agent: Agent) -> None:
        self._parser, self._request, self._agent = parser, request, agent
        saved, now = checkpoints.record_of(request.checkpoint or {})["settings"], self._comparable(options)
        before = self._parsed([arguments.as_option(request.saved)]) or {"model": request.saved["model"]}
        same = [
            n for n in saved if settings.is_unsaved(saved[n]) or not settings.differ(saved[n], agent.hparams.get(n))
        ]
        changed = _outside(_differences(before, {key: now[key] for key in before}), same)
        self._changed = [each for each in changed if not each[0].startswith("trainer.max_")]  # which only pause a run
        alone = self._parsed(request.args[1:]) if {"config", "model"} & request.typed else None
        kept = _outside(_differences(now, alone or now), list(agent.policy_settings()) if agent.init_from else [])
        self._kept = [each for each in kept if not prerequisites.needs_any(each[2])]

    def _parsed(self, args: list[str]) -> Settings | None:
        with suppress(Error), gated(self._request):
            if (config := self._parser.parse_args(args)).model:
                return self._comparable(self._parser.plain(config))
        return None

    def _comparable(self, options: Settings) -> Settings:
        arguments.without_default_rates(options["model"].get("init_args", {}))
        model = options["model"] | {"class_path": parts.path_of(trust.import_path(options["model"]["class_path"]))}
        same = {name: options[name] for name in ("threads", "monitor_mode", "trainer")}
        return same | {"monitor": options["monitor"] or self._agent.main_score, "model": model}

    def _left_out(self) -> str:
        listed = _listed(self._kept, "{} {} (not {})")
        return listed and f"\nThis command leaves out what the run keeps from before: {listed}. To change it, give it."

    def on_resuming(self, source: str) -> str:
        changed = f" Changed from here on: {_listed(self._changed)}." if self._changed else ""
        return f"Going on from step {self._agent.num_timesteps:,} of {source}.{changed}{self._left_out()}"

    def on_finished(self) -> str:
        """For a run whose budget is spent. New settings of its agent are refused, since no result has them."""
        agent = self._agent
        option = agent.budget_setting if "." in agent.budget_setting else f"model.{agent.budget_setting}"
        spent = f"The budget is spent after {agent.num_timesteps:,} steps. Raise --{option} to train on"
        unused = [
            each for each in self._changed if each[0] not in (option, "model.total_timesteps", "model.max_episodes")
        ]
        if any(key.startswith("model.") for key, *_ in unused):
            raise SettingError(f"Nothing is trained with {_listed(unused)}. {spent}, or take another folder.")
        idle = f"These changes have no effect: {_listed(unused)}. " if unused else ""
        return f"{idle}{spent}.{self._left_out()}"
