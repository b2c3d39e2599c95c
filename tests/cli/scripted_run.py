"""Takes the place of a sweep's `fit` where only the scheduling is tested. The files in the current folder steer it."""

import os
import select
import signal
import sys
from pathlib import Path

if __name__ == "__main__":
    folder = Path(sys.argv[-1].removeprefix("--run_folder="))
    with (folder / "starts").open("a") as starts:
        print(os.getpid(), file=starts)
    fault = Path("faults").read_text().split()[len((folder / "starts").read_text().split()) - 1 :][:1]
    if fault == ["held"]:
        sys.exit(f"rl-lightning: error: {folder} is in use by process 1.")
    if fault == ["killed"]:
        os.kill(os.getpid(), signal.SIGKILL)
    while Path("slow").exists():
        if select.select([sys.stdin], [], [], 0.05)[0]:
            (folder / "stopped").touch()
            sys.exit(143)
    (folder / "config.yaml").write_text("monitor: eval/return\nmodel: {class_path: PPO, init_args: {}}")
    (folder / "metrics.csv").write_text("step,eval/return\n1,5\n")
