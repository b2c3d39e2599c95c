"""`fit`, `test` and `predict`."""

import difflib
import logging
import re
import signal
import warnings
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

import torch
import yaml
from jsonargparse import Namespace
from lightning.pytorch import Callback, Trainer, seed_everything
from lightning.pytorch.callbacks import ProgressBar as LightningProgressBar
from lightning.pytorch.utilities import rank_zero_only
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from rl_lightning import checks, parts, settings, trust
from rl_lightning.cli import (
    arguments,
    config_files,
    diagnose,
    logs,
    mistakes,
    predict,
    prerequisites,
    presets,
    run_folder,
    trackers,
)
from rl_lightning.cli.changes import Changes
from rl_lightning.cli.folders import Folder
from rl_lightning.cli.parser import gated, parser_of
from rl_lightning.cli.starting import Start, StartAgain, launched_processes
from rl_lightning.cli.workers import waiting_for_workers
from rl_lightning.core.bases.agent import Agent
from rl_lightning.core.collect import registry
from rl_lightning.core.collect.watchdog import Watchdog
from rl_lightning.core.loop.progress import ProgressBar
from rl_lightning.core.loop.trainer_checks import check_trainer, refuse_log_model
from rl_lightning.core.store import checkpoints
from rl_lightning.errors import SettingError, TrainingError, about
from rl_lightning.files import address_of, is_url, locate, shown
from rl_lightning.settings import Settings


class _EndsOnSigterm(Callback):
    """A test has nothing to save, and Lightning's handler would let it go on."""

    def on_test_start(self, *args: Any) -> None:
        with suppress(ValueError):  # outside the main thread
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


class CLI:
    """Runs a command: LightningCLI's options, with presets, resuming from a checkpoint alone, and a run folder."""

    def __init__(self, request: arguments.Request) -> None:
        self.request, self.parser = request, parser_of(request.command)
        with gated(request):
            self._config = self._parse()
            self.options = self.parser.plain(self._config)
        self._made: dict[str, str] = request.mark(request.earlier("presets", {}))  # each `preset:` and its checkpoint
        if request.command == "fit":
            self._start = Start(request, self._root, self.options["run_folder"], self.options["ckpt_path"])
        self._prepare_process()
        self.model = self._make_agent()
        if request.command != "fit" and self.options["deterministic"] is None:
            self.options["deterministic"] = self.model.eval_deterministic
        self._read_trainer_options()
        getattr(self, request.command)()

    def _read_trainer_options(self) -> None:
        config = self._config.clone()
        config.pop("model")
        with gated(self.request):
            self.trainer_options: Settings = dict(self.parser.instantiate(config)["trainer"].items(branches=False))
        if str(root := self.trainer_options["default_root_dir"]).startswith("file://"):
            self.trainer_options["default_root_dir"] = address_of(root)

    @property
    def _root(self) -> str:
        return self.options["trainer"]["default_root_dir"] or "."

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
        if seed is True and self.request.command == "fit":  # the same command again keeps the seed that it drew
            seed = self.request.saved.get("seed_everything", True)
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
            if request.checkpoint is None:
                self._rehearse(cls, model)
            threads, model = torch.get_num_threads(), prerequisites.fulfil(model, self._train_first, self._made)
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
        decided = chosen.keys() - stated if agent.has_simulator else chosen.keys() - stated | {"normalize_observations"}
        for name in decided & agent.policy_settings().keys():  # so that config.yaml tells the truth
            plain["init_args"][name] = agent.hparams[name]
        return agent

    def _rehearse(self, cls: type[Agent], model: Settings) -> None:
        """Refuse wrong settings before a prerequisite is trained for them. Those that name one are left out."""
        chosen = {**model.get("init_args", {}), **model.get("dict_kwargs", {})}
        waiting = [name for name in chosen if prerequisites.needs_any(chosen[name])]
        self._read_trainer_options()
        check_trainer(self._make_trainer(logger=False, enable_checkpointing=True))
        for name in (name for name in waiting if parts.is_spec(chosen[name])):
            with about(name):
                parts.factory(name, chosen[name])()  # a part checks its settings, and opens no file yet
        try:
            self.model = cls(**{name: value for name, value in chosen.items() if name not in waiting})
            self.model.run.trusted = "trust" in self.request.typed
            self.prepare_fit()
        except SettingError as error:
            if not any(name in str(error) for name in waiting):
                raise

    def _train_first(self, preset: str) -> str:
        presets.find(preset)
        if launched_processes() > 1:
            raise SettingError(f"Under torchrun or srun, train {preset} first, and give the path of its best.ckpt.")
        print(f"First training {preset}, which this run needs.", flush=True)
        seed = self.options["seed_everything"]
        options = [f"--config={preset}", f"--seed_everything={seed}", f"--trainer.default_root_dir={self._root}"]
        if folder := self.options["run_folder"]:
            options.append(f"--run_folder={folder.rstrip('/')}/first/{run_folder.folder_name(preset)}")
        return _carry_out("fit", options, CLI).folder.result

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
        self.folder = folder = run_folder.RunFolder(options["monitor"], saving, options["monitor_mode"])
        own = trainer_options["callbacks"] or []
        has_bar = any(isinstance(each, LightningProgressBar) for each in (own if isinstance(own, list) else [own]))
        bar = [] if has_bar or trainer_options["enable_progress_bar"] is False else [ProgressBar()]
        logger = False if trainer_options["logger"] in (None, True) else trainer_options["logger"]
        self.trainer = trainer = self._make_trainer(*bar, folder, logger=logger, enable_checkpointing=True)
        self._check_options()
        agent.prepare_fit(trainer)
        if is_url(options["run_folder"] or options["ckpt_path"] or self._root):
            refuse_log_model(trainer)
        agent.run.require_resumable()

    def fit(self) -> None:
        self.prepare_fit()
        agent, options, trainer, folder = self.model, self.options, self.trainer, self.folder
        ckpt_path, chosen = options.pop("ckpt_path"), options.pop("run_folder")
        ckpt_path, leads = ckpt_path and address_of(ckpt_path), trainer.is_global_zero
        leads &= getattr(rank_zero_only, "rank", 0) == 0  # which is known before the launch
        changes = ckpt_path and Changes(self.parser, self.request, options, agent)
        if changes and agent.finished:
            folder.place = Folder.of(ckpt_path)
            print(changes.on_finished())
            return
        del options["trust"]
        options["format_version"] = config_files.FORMAT_VERSION
        folder.resume_options = " --trust" if names_foreign_code(options) else ""
        folder.config_text = yaml.safe_dump(options, sort_keys=False, allow_unicode=True)
        agent.run.config = {key: value for key, value in options.items() if key != "model"}
        agent.run.config["command"] = {"appended": self.request.appended, "presets": self._made}
        try:
            if leads and not self._start.open_folder(folder, ckpt_path, chosen, agent.num_timesteps):
                trainer.loggers = []
            else:
                if leads and changes:
                    print(changes.on_resuming(shown(locate(ckpt_path))), flush=True)
                self._start.add_loggers(trainer, folder, leads, board=self.trainer_options["logger"] is not False)
            self._start.hand_over(trainer, agent, ckpt_path)
            with waiting_for_workers(trainer):
                trainer.fit(agent, ckpt_path=ckpt_path)
        except MisconfigurationException as error:
            raise SettingError(f"trainer: {error}") from None
        except TrainingError:
            self._give_hints(leads)
            raise
        else:
            self._give_hints(leads)
        finally:
            folder.place.close()

    def _give_hints(self, leads: bool) -> None:
        """The loggers have written everything by now."""
        with suppress(SettingError):  # a run without TensorBoard's logger leaves nothing to read
            if leads and (hints := diagnose.diagnose(self.folder.place.address)):
                print(f"Hints:\n{diagnose.in_words(hints)}", flush=True)

    def _check_options(self) -> None:
        monitor, saved = self.options["monitor"], self.model.run.config
        usual = ["eval/return", "eval/length", "eval/success", "eval/reward"]
        misspelt = monitor not in (None, *usual[:3]) and difflib.get_close_matches(monitor, usual, cutoff=0.85)
        if misspelt or not (monitor is None or re.fullmatch(r"(eval|train|loss|time|value)/.+", monitor)):
            raise checks.refuse("monitor", monitor, "a logged scalar, such as eval/return or eval/success")
        if monitor in usual[:3] and not self.model.has_simulator:
            raise SettingError(
                f"Without an environment there is no {monitor}. Monitor eval/value or eval/log_likelihood."
            )
        if "monitor" in self.request.typed and not self.model.eval_episodes:
            raise SettingError("best.ckpt is chosen at each evaluation, so --monitor needs eval_episodes above 0.")
        if self.trainer.world_size != (launched := launched_processes()) > 1:
            raise SettingError(
                f"The launcher started {launched} processes, and the Trainer expects {self.trainer.world_size}. "
                "Set --trainer.num_nodes to the machines, and --trainer.devices to the processes on each."
            )
        if saved and saved["seed_everything"] != self.options["seed_everything"]:
            raise SettingError(
                f"A resumed run keeps its random streams, from seed {saved['seed_everything']}. "
                "For another seed, start a new run with --model.init_from."
            )

    def test(self) -> None:
        agent, options = self.model, self.options
        if logs.wanted(agent, options, "test"):
            logs.test(agent, options)
            return
        episodes = None if options["episodes"] is None else checks.count("episodes", options["episodes"])
        seed = int(options["seed_everything"])
        agent.test_options = {"episodes": episodes, "seed": seed, "deterministic": options["deterministic"]}
        logger = self.trainer_options["logger"] or False
        if agent.draws_in_test and self.trainer_options["logger"] in (None, True):
            logger = trackers.board_in(f"{Folder.of(options['ckpt_path']).address}/test")
        self.trainer = self._make_trainer(
            _EndsOnSigterm(), logger=logger, enable_progress_bar=False, enable_checkpointing=False
        )
        self.trainer.test(agent, verbose=False)
        if self.trainer.is_global_zero:
            print(agent.test_report())

    def predict(self) -> None:
        (logs if logs.wanted(self.model, self.options, "predict") else predict).predict(self.model, self.options)


def names_foreign_code(options: Settings) -> bool:
    """Whether a resume will ask for --trust. By now, all that the options name has been imported."""
    ids = [options["model"].get("init_args", {}).get(name) for name in ("env", "eval_env")]
    paths = [text for text in arguments.texts(options) if callable(trust.imported(text))]
    imports = any(isinstance(name, str) and registry.names_foreign_code(name) for name in ids)
    return imports or not all(map(trust.is_own, paths))


def _carry_out(command: str, options: list[str], cli: type[CLI]) -> CLI:
    more: tuple[str, ...] = ()
    while True:
        try:
            return cli(replace(arguments.prepare(command, [*options, *more]), given=options))
        except StartAgain as again:
            more += again.args


def run(command: str, options: list[str], cli: type[CLI] = CLI) -> None:
    for name in ("lightning", "lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)  # their notes on devices and services bury the run's own
    warnings.filterwarnings("ignore", "GPU available but not used")
    with arguments.naming_lines(options), closing(Watchdog()):
        _carry_out(command, options, cli)
