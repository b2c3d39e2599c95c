from pathlib import Path

import numpy as np
import pytest
import yaml

import rl_lightning as rl
from rl_lightning.cli import main

LOAN = "--model.env=rl_lightning/Loan-v0"
EXPERT = "--expert=rl_lightning.imitation.LoanExpert"
BEST = "lightning_logs/version_0/checkpoints/best.ckpt"


def test_record_clone_resume_and_record_the_clone(capsys):
    main(["predict", EXPERT, LOAN, "--episodes=30", "--output=my loans.npz"])
    assert "Recorded 30 episodes" in capsys.readouterr().out
    main(["fit", "--model=BC", LOAN, "--model.demonstrations=my loans.npz", "--trainer.max_epochs=2"])
    main(["fit", f"--ckpt_path={BEST.replace('best', 'last')}"])
    assert "Raise --trainer.max_epochs" in capsys.readouterr().out
    main(["fit", f"--ckpt_path={BEST.replace('best', 'last')}", "--trainer.max_epochs=3"])
    assert "Trained for 384 steps." in capsys.readouterr().out
    main(["predict", f"--ckpt_path={BEST}", "--episodes=4", "--seed_everything=7"])
    traced = rl.load(BEST).evaluate(4, seed=7, trace=True)["actions"]
    np.testing.assert_array_equal(rl.Demonstrations.load("demonstrations.npz").action, np.concatenate(traced))


def test_a_presets_expert_is_recorded_to_minari(monkeypatch, tmp_path):
    pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    main(["predict", "--config=dagger/loan", "--output=minari:loan/expert-v0"])
    assert rl.Demonstrations.load("minari:loan/expert-v0").success.tolist() == [True] * 10


def test_a_needed_preset_runs_first_and_the_config_names_its_checkpoint():
    first = {"env": "rl_lightning/Loan-v0", "expert": {"class_path": "rl_lightning.imitation.LoanExpert"}}
    model = {"class_path": "BC", "init_args": first | {"net_arch": [5], "expert_episodes": 3, "total_timesteps": 128}}
    Path("clone.yaml").write_text(yaml.safe_dump({"model": model}))
    main(["fit", "--config=ppo/loan", "--model.init_from=preset:clone.yaml", "--model.total_timesteps=1"])
    config = yaml.safe_load(Path("lightning_logs/version_1/config.yaml").read_text())
    assert Path(config["model"]["init_args"]["init_from"]).samefile(BEST)
    Path(BEST).unlink()
    main(["fit", "--ckpt_path=lightning_logs/version_1/checkpoints/last.ckpt", "--model.total_timesteps=1025"])
    assert rl.load(BEST.replace("_0", "_1")).net_arch == [5]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["predict", LOAN], "needs --ckpt_path, or --expert"),
        (["predict", EXPERT], "needs an environment"),
        (["predict", EXPERT, LOAN, "--output=kept.npz"], "--overwrite"),
        (["predict", EXPERT, LOAN, "--output=film.txt"], "ends in .npz"),
        (["predict", EXPERT, LOAN, "--output=kept.npz/inside.npz"], "no writable folder"),
        (["fit", "--model=BC", LOAN, "--model.demonstrations=kept.npz"], "damaged"),
        (["fit", "--config=ppo/loan", "--model.init_from=preset:bc/lone"], "Did you mean bc/loan"),
    ],
)
def test_mistakes_lose_nothing_and_leave_no_folder(options, message, capsys):
    Path("kept.npz").write_text("mine")
    with pytest.raises(SystemExit, match="2"):
        main(options)
    assert message in capsys.readouterr().err
    assert [(path.name, path.read_text()) for path in Path().iterdir()] == [("kept.npz", "mine")]
