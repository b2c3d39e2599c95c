"""`rl-lightning sweep`: many runs of `fit` in parallel processes, kept track of in an Optuna study."""

import argparse

from rl_lightning.cli.plain_parser import PlainParser

_EXAMPLES = """\
Every other option goes to `rl-lightning fit`. The same command resumes an interrupted sweep.

examples:
  rl-lightning sweep --config ppo/cartpole --n_seeds 5
  rl-lightning sweep --config ppo/cartpole --n_seeds 3 --grid model.n_epochs=5,20 --grid model.gamma=0.9,0.99
  rl-lightning sweep --grid config=ppo/cartpole,a2c/cartpole --seeds 1 2 3
  rl-lightning sweep --config ppo/cartpole --search model.learning_rate=1e-5:1e-2:log --n_trials 30"""


def _parser() -> PlainParser:
    description = "Train several seeds or a grid of settings, or search for settings."
    parser = PlainParser("rl-lightning sweep", description=description, epilog=_EXAMPLES, allow_abbrev=False)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    seeds, kind = parser.add_mutually_exclusive_group(), parser.add_mutually_exclusive_group()
    seeds.add_argument("--n_seeds", type=int, help="seeds 0, 1, ... for each choice of settings; default: 1")
    seeds.add_argument("--seeds", nargs="+", help="these seeds instead")
    several = {"action": "extend", "nargs": "+", "default": []}
    kind.add_argument("--grid", metavar="NAME=A,B", help="every combination of these values", **several)  # type: ignore[arg-type]
    kind.add_argument("--search", metavar="NAME=RANGE", help="LOW:HIGH[:log][:int], or choices A,B", **several)  # type: ignore[arg-type]
    parser.add_argument("--n_trials", type=int, help="of a search, over all machines; default: 20")
    parser.add_argument("--no_pruning", action="store_true", help="let a search's weak trials run to their end")
    parser.add_argument("--jobs", type=int, help="runs at a time; default: one for each core, or for each of --gpus")
    parser.add_argument(
        "--gpus", nargs="+", default=[], help="train on these, one for each job, named as in CUDA_VISIBLE_DEVICES"
    )
    parser.add_argument("--name", help="of the folder and the study; default: made from the settings")
    parser.add_argument("--storage", help="an Optuna storage URL; default: SQLite in the sweep's folder")
    parser.add_argument("--no_waiting", action="store_true", help="end without waiting for other commands' trials")
    parser.add_argument("--threshold", type=float, help="for the closing report")
    return parser


def run(options: list[str]) -> None:
    """Run the sweep that the options describe, or what is left of it."""
    given, for_fit = _parser().parse_known_args(options)

    from rl_lightning.cli.sweep import plan, scheduler

    scheduler.sweep(plan.Plan(given, for_fit))
