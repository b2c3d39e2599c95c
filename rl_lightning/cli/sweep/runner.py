"""The process of one run: a `fit` that shares its prerequisites with the sweep's other runs, and ends with the sweep.

The sweep holds the other end of its standard input, and closes that to stop it. So does the sweep's death.
"""

import gc
import json
import os
import signal
import sys
import threading
from pathlib import Path

from filelock import FileLock

from rl_lightning.cli import commands, presets
from rl_lightning.cli.run_folder import folder_name
from rl_lightning.core.loop.signals import StopRequests
from rl_lightning.errors import Error, SettingError
from rl_lightning.files import shown

COPIES = "RL_LIGHTNING_SWEEP_COPIES"  # a variable with the path of each prerequisite's config, as JSON
ON_A_GPU = "--trainer.accelerator=gpu"
_stopping = threading.Event()


class _Run(commands.CLI):
    def _train_first(self, preset: str) -> str:
        if not (copy := json.loads(os.environ[COPIES]).get(preset)):
            presets.find(preset)
            raise SettingError(f"{preset} did not exist when the sweep started.")
        seed, sweep = self.options["seed_everything"], Path(copy).parents[1]
        folder = Path(self.options["run_folder"], "first", folder_name(preset))  # where format 1 began it
        if not folder.is_dir():
            folder = sweep / "first" / Path(copy).stem / f"seed={seed}"
        print(f"This run needs {preset}, which is trained once, in {shown(folder)}.", flush=True)
        folder.mkdir(parents=True, exist_ok=True)
        best, last, done = folder / "checkpoints/best.ckpt", folder / "checkpoints/last.ckpt", folder / "trained"
        with FileLock(folder.with_name(f"{folder.name}.lock")):
            # Where a limit of the Trainer ended it, another `fit` would train on.
            if not (done.exists() and (best.exists() or last.exists())):
                options = [f"--config={copy}", f"--seed_everything={seed}", f"--run_folder={folder}"]
                options += [ON_A_GPU] if ON_A_GPU in sys.argv else []
                commands.run("fit", [*options, f"--trainer.default_root_dir={sweep}"], _Run)
                done.touch()
        if _stopping.is_set():  # the request came as the prerequisite ended
            sys.exit(128 + signal.SIGTERM)
        return str(best if best.exists() else last)


def _stop_at_the_end_of(pipe: int) -> None:
    os.read(pipe, 1)
    _stopping.set()
    listener = getattr(signal.getsignal(signal.SIGTERM), "__self__", None)
    if not (isinstance(listener, StopRequests) and listener.received):  # a second signal would end it without saving
        os.kill(os.getpid(), signal.SIGTERM)


def main() -> None:
    gc.freeze()  # or else the exit spends seconds on what the imports made
    if "LOCAL_RANK" not in os.environ:  # Lightning starts the other ranks by running this again
        threading.Thread(target=_stop_at_the_end_of, args=[os.dup(0)], daemon=True).start()
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)
    try:
        commands.run("fit", sys.argv[1:], _Run)
    except KeyboardInterrupt:
        sys.exit(130)
    except Error as error:
        print(f"rl-lightning: error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, SettingError) else 1)


if __name__ == "__main__":
    main()
