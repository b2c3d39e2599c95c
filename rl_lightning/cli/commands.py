"""`fit`, `test` and `predict`."""

import difflib
import logging
import os
import re
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml
from jsonargparse import Namespace
from lightning.pytorch import Callback, Trainer, seed_everything
from lightning.pytorch.callbacks import ProgressBar as LightningProgressBar
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities import rank_zero_only
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from rl_lightning import checks, parts, settings, trust
from rl_lightning.cli import arguments, config_files, mistakes, predict, prerequisites, presets, run_folder
from rl_lightning.cli.parser import gated, parser_of
from rl_lightning.core.bases.agent import Agent
from rl_lightning.core.loop.progress import ProgressBar
from rl_lightning.core.store import checkpoints
from rl_lightning.errors import SettingError
from rl_lightning.settings import Settings


def _launched_processes() -> int:
    """How many copies of this command torchrun or srun started."""
    return int(os.environ.get("WORLD_SIZE" if "TORCHELASTIC_RUN_ID" in os.environ else "SLURM_STEP_NUM_TASKS", 1))


class CLI:
    """Runs a command: LightningCLI's options, with presets, resuming from a checkpoint alone, and a run folder."""

    def __init__(self, request: arguments.Request) -> None:
        self.request, self.parser = request, parser_of(request.command)
        with gated(request):
            config = self._parse()
            self.options: Settings = yaml.safe_load(self.parser.dump(config, skip_unset=False, format="yaml"))
        self._prepare_process()
        self.model = self._make_agent()
        if request.command != "fit" and self.options["deterministic"] is None:
            self.options["deterministic"] = self.model.eval_deterministic
        config.pop("model")
        with gated(request):
            self.trainer_options: Settings = dict(self.parser.instantiate(config)["trainer"].items(branches=False))
        getattr(self, request.command)()

    def _parse(self) -> Namespace:
        args = self.request.args
        try:
            if self.request.command == "fit" and "print_config" in self.request.typed and "init_from" in self._stated():
                args = [*args, "--format_version=1"]  # the defaults that it prints must yield to init_from's settings
            config = self.parser.parse_args(args)
        except SettingError as error:
            raise mistakes.explain(self.parser, self.request, error) from None
        if not config.model or trust.imported(config.model.class_path) is Agent:
            raise mistakes.no_model()
        if not 0 <= config.seed_everything < 2**32:
            raise checks.refuse("seed_everything", config.seed_everything, "a whole number from 0 to 4294967295")
        return config

    def _stated(self) -> set[str]:
        """The agent's settings that options and files give, as opposed to those that the parser fills in."""
        args = [arg for arg in self.request.args if not arg.startswith("--print_config")]
        config = self.parser.parse_args(args, defaults=False)
        given = (config.get("model") or Namespace()).as_dict()
        stated = given.get("init_args", {}) | given.get("dict_kwargs", {})
        if config.get("format_version") == 1 and given:  # such a file lists every default
            defaults = settings.defaults(trust.import_path(given["class_path"]))
            yielding = [name for name in defaults if stated.get(name) == defaults[name]]
            return stated.keys() - {name for name in yielding if not self.request.has_typed(f"model.{name}")}
        return set(stated)

    def _prepare_process(self) -> None:
        seed, threads = self.options["seed_everything"], self.options["threads"]
        if seed is not False:
            self.options["seed_everything"] = seed_everything(None if seed is True else seed, workers=True)
        if threads is not None:
            torch.set_num_threads(checks.count("threads", threads))

    def _make_agent(self) -> Agent:
        """The agent builds its parts from their plain form, as it does when a checkpoint is loaded."""
        request, trusted = self.request, "trust" in self.request.typed
        arguments.without_default_rates(self.options["model"].get("init_args", {}))
        model = request.mark(self.options["model"])
        cls = trust.import_path(model["class_path"])
        if request.command == "fit" and prerequisites.needs_any(model):
            threads, model = torch.get_num_threads(), prerequisites.fulfil(model, self._train_first, {})
            torch.set_num_threads(threads)
            self._prepare_process()
        self.options["model"] = plain = checkpoints.encode(model) | {"class_path": parts.path_of(cls)}
        chosen = {**model.get("init_args", {}), **model.get("dict_kwargs", {})}
        if request.checkpoint is not None:
            kept = {key: value for key, value in request.beyond_text.items() if not request.has_typed(f"model.{key}")}
            chosen |= request.mark(kept)
            if request.command != "fit":
                chosen |= arguments.evaluation_overrides(request, chosen)
            return cls.restore_agent(request.checkpoint, chosen, trusted)
        stated = self._stated() if chosen.get("init_from") else chosen.keys()
        agent = cls(**{name: value for name, value in chosen.items() if name in stated})
        agent.run.trusted = trusted
        for name in (chosen.keys() - stated) & agent.policy_settings().keys():  # so that config.yaml tells the truth
            plain["init_args"][name] = agent.hparams[name]
        return agent

    def _train_first(self, preset: str) -> str:
        presets.find(preset)
        if _launched_processes() > 1:
            raise SettingError(f"Under torchrun or srun, train {preset} first, and give the path of its best.ckpt.")
        print(f"First training {preset}, which this run needs.", flush=True)
        root, seed = self.options["trainer"]["default_root_dir"] or ".", self.options["seed_everything"]
        options = [f"--config={preset}", f"--seed_everything={seed}", f"--trainer.default_root_dir={root}"]
        if folder := self.options["run_folder"]:
            options.append(f"--run_folder={Path(folder, 'first', run_folder.folder_name(preset))}")
        return str(CLI(arguments.prepare("fit", options)).folder.result)

    def _make_trainer(self, *extra: Callback, **overrides: Any) -> Trainer:
        given = self.trainer_options["callbacks"] or []
        options: Settings = {"callbacks": [*(given if isinstance(given, list) else [given]), *extra], **overrides}
        try:
            return Trainer(**self.trainer_options | options)
        except (MisconfigurationException, ValueError, RuntimeError) as error:
            raise SettingError(f"trainer: {error}") from None

    def prepare_fit(self) -> None:
        """Make the Trainer, and refuse what cannot work. Nothing is written yet."""
        agent, options, trainer_options = self.model, self.options, self.trainer_options
        saving = trainer_options["enable_checkpointing"] is not False and not trainer_options["fast_dev_run"]
        options["monitor"] = options["monitor"] or agent.main_score
        self.folder = folder = run_folder.RunFolder(options["monitor"], saving)
        own = trainer_options["callbacks"] or []
        has_bar = any(isinstance(each, LightningProgressBar) for each in (own if isinstance(own, list) else [own]))
        bar = [] if has_bar or trainer_options["enable_progress_bar"] is False else [ProgressBar()]
        logger = False if trainer_options["logger"] in (None, True) else trainer_options["logger"]
        self.trainer = trainer = self._make_trainer(*bar, folder, logger=logger, enable_checkpointing=True)
        self._check_options()
        agent.prepare_fit(trainer)
        agent.run.require_resumable()

    def fit(self) -> None:
        self.prepare_fit()
        agent, options, trainer, folder = self.model, self.options, self.trainer, self.folder
        ckpt_path, chosen = options.pop("ckpt_path"), options.pop("run_folder")
        if ckpt_path and agent.finished:
            folder.folder = Path(ckpt_path).expanduser().absolute().parent.parent
            option = agent.budget_setting if "." in agent.budget_setting else f"model.{agent.budget_setting}"
            print(f"The budget is spent after {agent.num_timesteps:,} steps. Raise --{option} to train on.")
            return
        del options["trust"]
        options["format_version"] = config_files.FORMAT_VERSION
        folder.resume_options = " --trust" if _names_foreign_code(options) else ""
        folder.config_text = yaml.safe_dump(options, sort_keys=False)
        agent.run.config = {key: value for key, value in options.items() if key != "model"}
        if trainer.is_global_zero and getattr(rank_zero_only, "rank", 0) == 0:  # the latter is known before launch
            self._open_folder(folder, ckpt_path, chosen)
        try:
            trainer.fit(agent, ckpt_path=ckpt_path and Path(ckpt_path).expanduser())
        except MisconfigurationException as error:
            raise SettingError(f"trainer: {error}") from None
        finally:
            if trainer.is_global_zero:
                folder.discard_if_unused()
        if trainer.is_global_zero:
            print(folder.summary(trainer, agent))

    def _check_options(self) -> None:
        monitor, saved = self.options["monitor"], self.model.run.config
        usual = ["eval/return", "eval/length", "eval/success", "eval/reward"]
        misspelt = monitor not in usual[:3] and difflib.get_close_matches(monitor, usual, cutoff=0.85)
        if misspelt or not re.fullmatch(r"(eval|train|loss|time)/.+", monitor):
            raise checks.refuse("monitor", monitor, "a logged scalar, such as eval/return or eval/success")
        if "monitor" in self.request.typed and not self.model.eval_episodes:
            raise SettingError("best.ckpt is chosen at each evaluation, so --monitor needs eval_episodes above 0.")
        if self.trainer.world_size != (launched := _launched_processes()) > 1:
            raise SettingError(
                f"The launcher started {launched} processes, and the Trainer expects {self.trainer.world_size}. "
                "Set --trainer.num_nodes to the machines, and --trainer.devices to the processes on each."
            )
        if saved and saved["seed_everything"] != self.options["seed_everything"]:
            raise SettingError(
                f"A resumed run keeps its random streams, from seed {saved['seed_everything']}. "
                "For another seed, start a new run with --model.init_from."
            )

    def _open_folder(self, folder: run_folder.RunFolder, ckpt_path: str | None, chosen: str | None) -> None:
        steps, elsewhere = self.model.num_timesteps, "trainer.default_root_dir" in self.request.typed
        root = Path(self.trainer.default_root_dir).absolute()
        old = run_folder.to_continue(Path(ckpt_path).expanduser().absolute(), steps) if ckpt_path else None
        if chosen:
            folder.open_at(Path(chosen).expanduser().absolute())
        elif old is None or (elsewhere and root.resolve() not in old.resolve().parents):
            folder.open_at(run_folder.claim(root))
        else:
            folder.folder, folder.is_new = old, False
        if ckpt_path:
            print(f"Going on from step {steps:,} of {ckpt_path}.{self._changes()}", flush=True)
        if self.trainer_options["logger"] is not False:
            # purge_step hides what a killed run logged after its last checkpoint.
            path, purge = folder.folder, steps + 1 if any(folder.folder.glob("events.*")) else None
            place = path.parent.parent, path.parent.name, path.name
            board = TensorBoardLogger(*place, default_hp_metric=False, purge_step=purge)
            self.trainer.loggers = [board, *self.trainer.loggers]

    def _changes(self) -> str:
        """A sentence, with a leading space, on the settings that differ from the checkpoint's."""
        saved, now = checkpoints.record_of(self.request.checkpoint or {})["settings"], self.model.hparams
        changed = [
            f"{key} {old!s:.60} to {now[key]!s:.60}" for key, old in saved.items() if _differs(old, now.get(key, old))
        ]
        return f" Changed from here on: {'; '.join(changed)}." if changed else ""

    def test(self) -> None:
        agent, options = self.model, self.options
        episodes = None if options["episodes"] is None else checks.count("episodes", options["episodes"])
        seed = int(options["seed_everything"])
        agent.test_options = {"episodes": episodes, "seed": seed, "deterministic": options["deterministic"]}
        logger = self.trainer_options["logger"] or False
        if agent.draws_in_test and self.trainer_options["logger"] in (None, True):
            folder = Path(options["ckpt_path"]).expanduser().absolute().parent
            folder = folder.parent if folder.name == "checkpoints" else folder
            logger = TensorBoardLogger(folder, "", "test", default_hp_metric=False)
        self.trainer = self._make_trainer(logger=logger, enable_progress_bar=False, enable_checkpointing=False)
        self.trainer.test(agent, verbose=False)
        if self.trainer.is_global_zero:
            print(agent.test_report())

    def predict(self) -> None:
        predict.predict(self.model, self.options)


def _differs(old: Any, new: Any) -> bool:
    """An argument that a part has gained since, and that the parser has filled in as `None`, is no change."""
    if isinstance(old, dict) and isinstance(new, dict):
        return any(_differs(old.get(key), new.get(key)) for key in old.keys() | new.keys())
    return bool(np.any(old != new))


def _names_foreign_code(options: Settings) -> bool:
    """Whether a resume will ask for --trust. By now, all that the options name has been imported."""
    ids = [options["model"].get("init_args", {}).get(name) for name in ("env", "eval_env")]
    paths = [text for text in arguments.texts(options) if callable(trust.imported(text))]
    return any(isinstance(name, str) and ":" in name for name in ids) or not all(map(trust.is_own, paths))


def run(command: str, options: list[str], cli: type[CLI] = CLI) -> None:
    for name in ("lightning", "lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)  # their notes on devices and services bury the run's own
    warnings.filterwarnings("ignore", "GPU available but not used")
    with arguments.naming_lines(options):
        cli(arguments.prepare(command, options))
