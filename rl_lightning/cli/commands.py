"""`fit`, `test` and `predict`, on LightningCLI."""

import difflib
import logging
import os
import re
import warnings
from pathlib import Path
from typing import Any

import torch
import yaml
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ProgressBar as LightningProgressBar
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities import rank_zero_only
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from rl_lightning import checks, parts
from rl_lightning.cli import arguments, config_files, predict, prerequisites, presets, run_folder
from rl_lightning.cli.parser import Parser, algorithms
from rl_lightning.core.bases.agent import Agent
from rl_lightning.core.loop.progress import ProgressBar
from rl_lightning.core.store import checkpoints, loading
from rl_lightning.core.store.trust import foreign_name
from rl_lightning.errors import SettingError


def _launched_processes() -> int:
    """How many copies of this command torchrun or srun started."""
    return int(os.environ.get("WORLD_SIZE" if "TORCHELASTIC_RUN_ID" in os.environ else "SLURM_STEP_NUM_TASKS", 1))


class CLI(LightningCLI):
    """LightningCLI with presets, resuming from a checkpoint alone, and a run folder."""

    def __init__(self, request: arguments.Request) -> None:
        self.request = request
        algorithms()
        super().__init__(
            Agent,
            subclass_mode_model=True,
            parser_class=Parser,
            parser_kwargs={"prog": "rl-lightning"},
            seed_everything_default=0,
            trainer_defaults={"devices": 1, "enable_model_summary": False},
            save_config_callback=None,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    def subcommands(self) -> dict[str, set[str]]:  # type: ignore[override]
        return {self.request.args[0]: set()}

    def _prepare_subcommand_parser(self, klass: type, subcommand: str, **kwargs: Any) -> LightningArgumentParser:
        parser = self.init_parser(**kwargs)
        self.add_default_arguments_to_parser(parser)
        parser.add_argument("--ckpt_path", type=str | None, help="A checkpoint. Typed options win over its saved ones.")
        parser.add_argument("--trust", action="store_true", help="Let the checkpoint name code to import and run.")
        parser.add_argument(
            "--threads", type=int | None, help="Threads of torch on each rank. Default: its own choice."
        )
        if subcommand == "fit":
            parser.add_argument(
                "--monitor", type=str | None, help="What best.ckpt is highest in. Default: eval/return."
            )
            parser.add_argument(
                "--run_folder", type=str | None, help="In place of lightning_logs/version_N. A run in it goes on."
            )
            parser.add_argument(
                "--format_version", type=int, default=config_files.FORMAT_VERSION, help="Of a config file."
            )
        else:
            usual = "the agent's eval_episodes" if subcommand == "test" else "10, or 1 for a video"
            parser.add_argument("--episodes", type=int | None, help=f"Default: {usual}.")
            parser.add_argument(
                "--deterministic",
                type=bool | None,
                help="Take the best action, or sample. Default: eval_deterministic.",
            )
        if subcommand == "predict":
            predict.add_arguments(parser)
        parser.add_lightning_class_args(Trainer, "trainer")
        parser.set_defaults({f"trainer.{name}": value for name, value in self.trainer_defaults.items()})
        parser.add_lightning_class_args(Agent, "model", subclass_mode=True)
        return parser

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        self.config = parser.parse_args(self.request.args)
        seed = self.config[self.request.args[0]].seed_everything
        if not 0 <= seed < 2**32:
            raise checks.refuse("seed_everything", seed, "a whole number from 0 to 4294967295")

    def _parse_ckpt_path(self) -> None:
        """The saved config is already among the arguments, before the typed ones."""

    def instantiate_classes(self) -> None:
        parser, config = self._parser(self.subcommand), self.config[str(self.subcommand)]
        self.options = yaml.safe_load(parser.dump(config, skip_unset=False, format="yaml"))
        threads = torch.get_num_threads() if config.threads is None else checks.count("threads", config.threads)
        torch.set_num_threads(threads)
        # The agent builds its parts from their plain form, as it does when a checkpoint is loaded.
        model = self.options["model"]
        arguments.without_default_rates(model.get("init_args", {}))
        cls = parts.import_path(model["class_path"])
        if self.subcommand == "fit" and prerequisites.needs_any(model):
            model.update(prerequisites.fulfil(model, self._train_first, {}))
            self._set_seed()
            torch.set_num_threads(threads)
        chosen = {**model.get("init_args", {}), **model.get("dict_kwargs", {})}
        if self.request.checkpoint is None:
            self.model = cls(**chosen)
        else:
            typed = {
                name.removeprefix("model.").removeprefix("init_args.").partition(".")[0] for name in self.request.typed
            }
            chosen |= {name: value for name, value in self.request.beyond_text.items() if name not in typed}
            self.model = loading.restore(cls, chosen, self.request.checkpoint)
        self.model.run.trusted = self.options["trust"]
        if self.subcommand != "fit" and self.options["deterministic"] is None:
            self.options["deterministic"] = self.model.eval_deterministic
        model["class_path"] = parts.path_of(cls)
        without_model = config.clone()
        without_model.pop("model")
        self.trainer_options = dict(parser.instantiate(without_model)["trainer"].items(branches=False))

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

    def _make_trainer(self, *extra: Any, **overrides: Any) -> Trainer:
        options: Any = self.trainer_options
        given = options["callbacks"] or []
        callbacks = [*(given if isinstance(given, list) else [given]), *extra]
        try:
            return Trainer(**options | {"callbacks": callbacks} | overrides)
        except (MisconfigurationException, ValueError, RuntimeError) as error:
            raise SettingError(f"trainer: {error}") from None

    def _run_subcommand(self, subcommand: str) -> None:
        getattr(self, subcommand)()

    def prepare_fit(self) -> None:
        """Make the Trainer, and refuse what cannot work. Nothing is written yet."""
        agent, options, trainer_options = self.model, self.options, self.trainer_options
        saving = trainer_options["enable_checkpointing"] is not False and not trainer_options["fast_dev_run"]
        options["monitor"] = options["monitor"] or agent.main_score
        self.folder = folder = run_folder.RunFolder(options["monitor"], saving)
        own = trainer_options["callbacks"] or []
        has_bar = any(isinstance(each, LightningProgressBar) for each in (own if isinstance(own, list) else [own]))
        bar = [] if has_bar or trainer_options["enable_progress_bar"] is False else [ProgressBar()]
        logger = trainer_options["logger"]
        self.trainer = trainer = self._make_trainer(
            *bar, folder, logger=False if logger in (None, True) else logger, enable_checkpointing=True
        )
        self._check_options()
        agent.check_fit(trainer)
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
        folder.resume_options = " --trust" if foreign_name(options) else ""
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

    @staticmethod
    def _is_misspelt(monitor: str) -> bool:
        usual = ["eval/return", "eval/length", "eval/success", "eval/reward"]
        return monitor not in usual[:3] and bool(difflib.get_close_matches(monitor, usual, cutoff=0.85))

    def _check_options(self) -> None:
        monitor, saved = self.options["monitor"], self.model.run.config
        if not re.fullmatch(r"(eval|train|loss|time)/.+", monitor) or self._is_misspelt(monitor):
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
                f"A resumed run goes on with its random streams, from seed {saved['seed_everything']}. "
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
            board = TensorBoardLogger(
                path.parent.parent, path.parent.name, path.name, default_hp_metric=False, purge_step=purge
            )
            self.trainer.loggers = [board, *self.trainer.loggers]

    def _changes(self) -> str:
        """A sentence, with a leading space, on the settings that differ from the checkpoint's."""
        saved, now = checkpoints.record_of(self.request.checkpoint)["settings"], self.model.hparams
        changed = [
            f"{name} {old!s:.60} to {now[name]!s:.60}" for name, old in saved.items() if now.get(name, old) != old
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


def run(command: str, options: list[str], cli: type[CLI] = CLI) -> None:
    """Run a command with the typed options."""
    for name in ("lightning", "lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)  # their notes on devices and services bury the run's own
    warnings.filterwarnings("ignore", "GPU available but not used")
    with arguments.naming_lines(options):
        cli(arguments.prepare(command, options))
