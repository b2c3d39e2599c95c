"""Small logs whose right answers are known."""

import numpy as np
import pandas as pd

import rl_lightning as rl
from tests import toys

CLEAN = """\
episode,obs_0,obs_1,action,reward,terminated,truncated
a,0.5,1,left,1.5,0,0
a,1.5,2,right,0,0,0
a,2.5,3,left,-1.25,1,0
b,3.5,4,right,2,0,0
b,4.5,5,wait,3,0,1
"""
SMALL = {"net_arch": [16], "batch_size": 32, "learning_rate": 1e-2, "gamma": 0.5, "eval_updates": 100, "compile": False}


def frame(log, next_observation=False):
    """Demonstrations as a table."""
    parts = []
    for number, each in enumerate(log):
        last = np.arange(len(each.action)) == len(each.action) - 1
        columns = {"episode": number} | {f"obs_{i}": column[:-1] for i, column in enumerate(each.observation.T)}
        columns |= {"action": each.action.reshape(len(last)), "reward": each.reward}
        columns |= {"terminated": last & each.terminated, "truncated": last & ~each.terminated}
        if next_observation:
            columns |= {f"next_obs_{i}": column[1:] for i, column in enumerate(each.observation.T)}
        parts.append(pd.DataFrame(columns))
    return pd.concat(parts, ignore_index=True)


def guesses(continuous=False, episodes=60, seed=0, words=False):
    """Random answers to the toy task, from which only the rewards tell the right one."""
    expert, kwargs = toys.guess_box_expert if continuous else toys.guess_expert, {"continuous": continuous}
    table = frame(rl.record(expert, "toys/Guess-v0", env_kwargs=kwargs, episodes=episodes, seed=seed, epsilon=1))
    return table.assign(action=table.action.map({0: "minus", 1: "plus"})) if words else table
