"""`python -m rl_lightning`, the same as `rl-lightning`."""

from rl_lightning.cli import main

if __name__ == "__main__":
    main()
