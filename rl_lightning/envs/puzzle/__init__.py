"""The puzzle game of Fredslund and co-authors (2021), in which objects must be visited in a causal order."""

from rl_lightning.envs.puzzle.env import PuzzleEnv, PuzzleVectorEnv

__all__ = ["PuzzleEnv", "PuzzleVectorEnv"]
