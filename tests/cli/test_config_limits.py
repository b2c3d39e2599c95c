import json
import os
from pathlib import Path

import pytest
import yaml

from rl_lightning.cli import config_files, main
from tests.cli.common import final, tiny

BOMB = "{" + ", ".join(f"a{i}: &a{i} [{', '.join([f'*a{i - 1}' if i else 'x'] * 9)}]" for i in range(12)) + "}"
MERGES = "{" + ", ".join(f"a{i}: &a{i} {{<<: [{f'*a{i - 1}, ' * 9 if i else '{x: 1}'}]}}" for i in range(12)) + "}"
TOO_MUCH = {
    "circle": ("&a {x: *a}", "inside what it refers to"),
    "deep": ("{x: " + "[" * 2000 + "]" * 2000 + "}", "32 levels"),
    "deep by aliases": (
        "{a0: &a0 x, " + ", ".join(f"a{i + 1}: &a{i + 1} [*a{i}]" for i in range(40)) + "}",
        "32 levels",
    ),
    "aliases": (BOMB, "50,000 values"),
    "merges": (MERGES, "50,000 values"),
    "repeated text": ("{a: &a " + "x" * 10_000 + ", b: [" + "*a, " * 200 + "]}", "1 MB"),
}


@pytest.mark.parametrize("where", ["config", "option", "option's file", "text in a config"])
@pytest.mark.parametrize("kind", TOO_MUCH)
def test_yaml_past_a_limit_is_refused_wherever_it_stands(kind, where, capsys):
    text, message = TOO_MUCH[kind]
    inner = json.dumps(text) if where == "text in a config" else text
    Path("c.yaml").write_text(f"model:\n  class_path: DQN\n  init_args:\n    env_kwargs: {inner}")
    Path("kwargs.yaml").write_text(text)
    option = {"option": f"--model.env_kwargs={text}", "option's file": "--model.env_kwargs=kwargs.yaml"}
    with pytest.raises(SystemExit, match="2"):
        tiny(option.get(where, "--config=c.yaml"))
    error = capsys.readouterr().err
    assert message in error
    assert ("c.yaml, line 4" in error) == (where == "config")


def test_a_large_file_is_refused_unread(capsys):
    Path("c.yaml").touch()
    os.truncate("c.yaml", 2**34)
    with pytest.raises(SystemExit, match="2"):
        tiny("--config=c.yaml")
    assert "at most 1 MB" in capsys.readouterr().err


def test_aliases_within_the_limits_work():
    Path("c.yaml").write_text("a: &size [8, 8]\nb: *size\nc: &c {x: 1}\nd: {<<: *c, y: 2}\ne: " + "[" * 30 + "]" * 30)
    assert config_files.read(Path("c.yaml")) == yaml.safe_load(Path("c.yaml").read_text())


@pytest.mark.parametrize("dump", [json.dumps, yaml.safe_dump, lambda config: json.dumps(config, ensure_ascii=False)])
def test_emoji_in_a_path_survive_a_config_a_resume_and_a_repeat(dump):
    Path("c.yaml").write_text(dump({"trainer": {"default_root_dir": "läufe 🚀"}}), encoding="utf-8")
    tiny("--config=c.yaml", "--trainer.max_epochs=1", folder=None)
    first = "läufe 🚀/lightning_logs/version_0"
    main(["fit", f"--ckpt_path={first}/checkpoints/last.ckpt", "--trainer.max_epochs=2"])
    main(["fit", f"--config={first}/config.yaml"])
    assert [final(folder)["_extra_state"] for folder in (first, first.replace("_0", "_1"))] == [200, 200]
    assert sorted(os.listdir()) == ["c.yaml", "läufe 🚀"]
