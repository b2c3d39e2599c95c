from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import rl_lightning as rl
from rl_lightning.cli import main
from tests import tiny_multiwoz, toys
from tests.helpers import assert_same, fit, saved, weights
from tests.rewards.tasks import GUESS, small

RIGHT = np.eye(4, dtype=np.int8), np.arange(4)


@pytest.mark.parametrize(
    ("cls", "settings"),
    [
        (rl.OfflineGAN, {"encoder": "autoencoder", "action_code": "segmented"}),
        (rl.OfflineGAN, {"encoder": "none", "action_code": "binary"}),
        (rl.MultiLevelGAN, {}),
    ],
)
def test_learns_and_loads_without_its_environment(cls, settings):
    model = fit(small(cls, **settings))
    assert model.validate("env:test")["auc"] > 0.9
    loaded = rl.load(saved(model), env="toys/Absent-v0")
    np.testing.assert_array_equal(loaded.score(*RIGHT), model.score(*RIGHT))
    assert loaded.score(RIGHT[0][0], 0) > loaded.score(RIGHT[0][0], 3)
    assert loaded.act(RIGHT[0]).tolist() == [0, 1, 2, 3]


def test_each_stage_trains_its_own_networks_and_resumes_exactly():
    def make():
        L.seed_everything(0, verbose=False)
        return small(total_timesteps=640, encoder_timesteps=320, epoch_timesteps=160, pool_size=4)

    def changed(before, after):
        names = (name for name in before if name != "_extra_state" and not torch.equal(before[name], after[name]))
        return {name.removeprefix("policy.").partition(".")[0] for name in names}

    start, unbroken = weights(make()), weights(fit(make()))
    stops = [fit(make(), max_epochs=epochs) for epochs in (1, 2, 3)]
    assert changed(start, weights(stops[1])) == {"encoder", "decoders"}
    assert changed(weights(stops[1]), unbroken) == {"discriminator", "generator"}
    for stopped in stops:
        assert_same(weights(fit(rl.load(saved(stopped)))), unbroken)
    with pytest.raises(rl.CheckpointError, match="untrained discriminator"):
        rl.DQN("toys/Pick-v0", reward=rl.FrozenReward(saved(stops[1])))


def test_wasserstein_clips_weights_and_steps_the_generator_less_often():
    model = fit(small(encoder="none", adversarial_loss="wasserstein", total_timesteps=192), precision="bf16-mixed")
    assert max(p.abs().max().item() for p in model.policy.discriminator.parameters()) == pytest.approx(0.03)
    assert (model.update.count, model.update_generator.count) == (12, 4)
    assert isinstance(model.trainer.optimizers[0], torch.optim.RMSprop)


@pytest.mark.parametrize("actions", [spaces.Box(-2, 2, (2,)), spaces.MultiDiscrete([2, 3])])
def test_other_spaces(actions):
    observations = spaces.Dict(position=spaces.Box(-1, 1, (2,)), room=spaces.Discrete(3))
    data = {"expert": lambda _: np.array([1, 2]), "expert_episodes": 20, "normalize_observations": True}
    model = small(env=lambda: toys.Strict(observations, actions), total_timesteps=640, encoder_timesteps=64, **data)
    assert fit(model).validate()["auc"] > 0.8
    assert model.policy.preprocess.binary.tolist() == [False, False, True, True, True]


def test_evaluation_uses_episodes_that_were_not_learned_from():
    model = fit(small(eval_episodes=15, encoder="none", total_timesteps=32))
    assert (len(model.transitions), len(model.held_out())) == (75, 15)
    whole = fit(small(eval_demonstrations="env:val,episodes=7", encoder="none", total_timesteps=32))
    assert (len(whole.transitions), len(whole.held_out())) == (120, 7)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"demonstrations": None}, "needs demonstrations"),
        ({"demonstrations": "env:val,colour=red"}, "take split, episodes"),
        ({"env": GUESS}, "no demonstrations of its own"),
        ({"eval_episodes": 40}, "leaves none"),
        ({"encoder_timesteps": 5000}, "leaves nothing"),
        ({"net_arch": [8]}, "no use for net_arch"),
        ({"dropout": 1}, "below 1"),
        ({"reward": rl.GAIL()}, "no effect"),
        ({"env": GUESS, "action_code": "segmented"}, "action_features"),
        ({"env": "Pendulum-v1", "action_code": "binary"}, "Discrete"),
        ({"cls": rl.MultiLevelGAN, "env": GUESS}, "needs action_labels"),
        ({"cls": rl.MultiLevelGAN, "action_labels": [[0, 1], [1]]}, "each of the 4 actions"),
        ({"cls": rl.MultiLevelGAN, "combination": 2}, "'product', 0, 1, not 2"),
    ],
)
def test_wrong_settings_are_refused(settings, message):
    with pytest.raises(rl.SettingError, match=message):
        fit(small(**settings))


def test_from_the_command_line_on_dialogues(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("RL_LIGHTNING_DATA", str(tmp_path))
    tiny_multiwoz.write(tmp_path)
    short = ["--model.total_timesteps=1280", "--model.encoder_timesteps=640", "--model.eval_episodes=3"]
    main(["fit", "--config=multi-level-gan/dialogue", "--model.demonstrations=env:train,without_domain=hotel", *short])
    main(["fit", "--config=offline-gan/dialogue", *short])
    multi, single = (f"lightning_logs/version_{i}/checkpoints/best.ckpt" for i in (0, 1))
    capsys.readouterr()
    main(["test", "--ckpt_path", multi])
    printed, folder = capsys.readouterr().out, Path("lightning_logs/version_0/test")
    compared = rl.rewards.compare({"multi": multi, "single": single}, "env:test", output="all.png")
    assert list(compared) == ["multi, das", "multi, hard_update", "multi, product", "single"]
    assert printed.splitlines()[2].split()[:2] == ["eval/auc", f"{compared['multi, das']['auc']:.3f}"]
    assert (folder / "scores.png").read_bytes()[1:4] == Path("all.png").read_bytes()[1:4] == b"PNG"
    tags = EventAccumulator(str(folder)).Reload().Tags()
    assert (tags["images"], len(tags["histograms"]), "eval/auc" in tags["scalars"]) == (["eval/scores"], 3, True)

    main(["fit", "--config=dqn/dialogue", "--model.reward", multi, "--model.total_timesteps=200"])
    Path(multi).unlink()
    main(["fit", "--ckpt_path=lightning_logs/version_2/checkpoints/last.ckpt", "--model.total_timesteps=400"])
    assert "Trained for 400 steps" in capsys.readouterr().out
