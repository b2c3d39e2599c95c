"""The `rl-lightning` command. Help and `list` import no torch, so that they answer at once."""

import gc
import io
import os
import sys
from importlib import import_module
from types import ModuleType

from rl_lightning import __version__
from rl_lightning.cli import presets
from rl_lightning.errors import Error, SettingError, suggest

_ON_THE_TRAINER = ("fit", "test", "predict")
_PLAIN = ("check", "diagnose", "import", "sweep", "report", "export", "data", "metareasoning", "causal-graph")
_MODULES = {"import": "importing", "causal-graph": "causal_graph"}
_HELP = """\
usage: rl-lightning COMMAND [options]

Reinforcement learning on the PyTorch Lightning Trainer.

commands:
  fit            Train an agent, or resume a run
  test           Evaluate a checkpoint
  predict        Film, show or record a checkpoint's or an expert's episodes
  check          Try an environment, and report what would go wrong
  diagnose       Say why a run may not be learning, and what to try
  import         Bring in a model of Stable-Baselines3, or settings from its RL Zoo
  sweep          Train several seeds or a grid of settings, or search for settings
  report         Compare runs in a table and an HTML page
  export         Write a policy as ONNX, or for torch.export
  list           Show the presets
  data           Download a data set
  metareasoning  Solve a decision problem, compare policies on it, or ask which test to make next
  causal-graph   Find which objects of a grid world must be gone before others

examples:
  rl-lightning check my_module:MyTask-v0
  rl-lightning fit --config ppo/cartpole
  rl-lightning fit --config ppo/cartpole --model.learning_rate 1e-3 --seed_everything 3
  rl-lightning fit --model SAC --model.env Pendulum-v1 --trainer.devices 2
  rl-lightning fit --ckpt_path lightning_logs/version_0/checkpoints/last.ckpt
  rl-lightning test --ckpt_path lightning_logs/version_0/checkpoints/best.ckpt
  rl-lightning predict --ckpt_path lightning_logs/version_0/checkpoints/best.ckpt --output episode.gif
  rl-lightning diagnose lightning_logs/version_0
  rl-lightning import ppo_cartpole.zip --env CartPole-v1 --output agent.ckpt
  rl-lightning sweep --config ppo/cartpole --n_seeds 5 --grid model.n_epochs=5,20
  rl-lightning report lightning_logs --threshold 475
  rl-lightning export --ckpt_path lightning_logs/version_0/checkpoints/best.ckpt --output policy.onnx

`rl-lightning COMMAND --help` shows the options, and `rl-lightning fit --model.help PPO` an algorithm's settings."""


def _load(module: str, own_process: bool) -> ModuleType:
    """Searching what torch and Lightning create on import for garbage takes seconds, then and at the exit."""
    if not own_process:
        return import_module(f"{__name__}.{module}")
    gc.disable()
    try:
        return import_module(f"{__name__}.{module}")
    finally:
        gc.freeze()
        gc.enable()


def main(args: list[str] | None = None) -> None:
    """Run the command line. A mistake ends it with one message, and status 2 for a setting or 1 otherwise."""
    command, *options = (sys.argv[1:] if args is None else args) or ["--help"]
    if os.getcwd() not in sys.path:  # as under `python -m`, so that users can name modules of their own
        sys.path.append(os.getcwd())
    if args is None and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for what the terminal's encoding lacks
    try:
        if command in ("-h", "--help"):
            print(_HELP)
        elif command == "--version":
            print(__version__)
        elif command == "list":
            print(presets.table())
        elif command in _PLAIN:
            _load(_MODULES.get(command, command), args is None).run(options)
        elif command in _ON_THE_TRAINER:
            _load("commands", args is None).run(command, options)
        else:
            known = [*_ON_THE_TRAINER, "list", *_PLAIN]
            raise SettingError(f"The commands are {', '.join(known)}, not {command!r}.{suggest(command, known)}")
    except KeyboardInterrupt:  # before training began, so there is nothing to save
        sys.exit(130)
    except Error as error:
        print(f"rl-lightning: error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, SettingError) else 1)
