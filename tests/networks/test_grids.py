"""The convolutional network finds a grid's channels."""

import functools

import numpy as np
import pytest
import torch
from gymnasium import spaces

import rl_lightning as rl
from rl_lightning.networks import CNN, PerKey
from tests import toys
from tests.helpers import assert_same, fit, saved, weights


def channels(module):
    return next(each for each in module.modules() if isinstance(each, torch.nn.Conv2d)).in_channels


def agent_for(space, **settings):
    return rl.A2C(lambda: toys.Strict(space, spaces.Discrete(2)), total_timesteps=20, eval_episodes=1, **settings)


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.float32])
@pytest.mark.parametrize(
    ("shape", "found"),
    [
        ((10, 10, 4), 4),
        ((4, 10, 10), 4),
        ((8, 8, 20), 20),
        ((20, 8, 8), 20),
        ((6, 7, 2), 2),
        ((2, 6, 7), 2),
        ((9, 9), 1),
        ((3, 3, 2), 2),
        ((3, 10, 10, 4), 12),
    ],
)
def test_channels_are_found_where_they_are(shape, found, dtype, caplog):
    assert channels(fit(agent_for(spaces.Box(0, 1, shape, dtype), network=CNN)).policy) == found
    assert "channels_last" not in caplog.text


def test_either_layout_computes_the_same():
    first, last = CNN(spaces.Box(0, 1, (3, 6, 7))), CNN(spaces.Box(0, 1, (6, 7, 3)))
    last.load_state_dict(first.state_dict())
    grids = torch.rand(5, 3, 6, 7)
    assert_same(last(grids.permute(0, 2, 3, 1)), first(grids), 1e-6)


@pytest.mark.parametrize("shape", [(10, 10, 10), (12, 7, 9), (4, 5, 20)])
def test_a_doubtful_shape_is_pointed_out_and_can_be_stated(shape, caplog):
    space = spaces.Box(0, 1, shape)
    assert [channels(CNN(space, channels_last=last)) for last in (False, True)] == [shape[0], shape[-1]]
    assert not caplog.text
    assert channels(CNN(space)) == shape[0]
    assert "Set its channels_last" in caplog.text


def test_the_default_encoder_still_flattens_a_grid():
    assert type(agent_for(spaces.Box(0, 1, (10, 10, 4), bool)).policy.network.features.encoder) is torch.nn.Flatten


def test_a_checkpoint_of_format_1_keeps_its_layout():
    space, rows = spaces.Dict(grid=spaces.Box(0, 1, (6, 6, 4))), functools.partial(CNN, channels_last=False)
    earlier = fit(agent_for(space, network=functools.partial(PerKey, encoders={"grid": rows})), max_steps=2)
    checkpoint = torch.load(saved(earlier))
    record = checkpoint["rl_lightning"]
    record["format_version"] = 1
    del record["finds_channels"], record["best_was_wrapped"]
    for stored in (record["settings"], record["policy_settings"]):
        del stored["network"]["init_args"]["encoders"]["grid"]["init_args"]
    torch.save(checkpoint, "old.ckpt")
    network = functools.partial(PerKey, encoders={"grid": CNN})
    assert channels(agent_for(space, network=network)) == 4
    assert channels(agent_for(space, init_from="old.ckpt")) == 6
    finished = weights(fit(earlier))
    for resumed in (rl.load("old.ckpt", env=earlier.source.env), agent_for(space, network=network)):
        assert_same(weights(fit(resumed, "old.ckpt")), finished)
        assert channels(rl.load(saved(resumed))) == 6
