import csv
import io
import math
import sys
from html.parser import HTMLParser
from pathlib import Path

import fsspec
import numpy as np
import pytest
import yaml
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from torch.utils.tensorboard import SummaryWriter

from rl_lightning.cli import main
from rl_lightning.cli.report import logs
from rl_lightning.cli.report.statistics import Estimate, band, steps_to
from tests.conformance.cases import make
from tests.helpers import fit, python


def write_run(name, values, seed=0, algorithm="PPO", steps=None, **settings):
    folder = Path("lightning_logs", name)
    with SummaryWriter(folder) as writer:
        for step, value in zip(steps or range(100, 10_000, 100), values, strict=False):
            writer.add_scalar("eval/return", value, step)
    model = {"class_path": f"rl_lightning.{algorithm}", "init_args": {"env": "Task-v0", **settings}}
    config = {"seed_everything": seed, "trainer": {"default_root_dir": name}, "model": model}
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    return folder


def rows(name="report.csv"):
    with open(name, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_known_answers():
    assert Estimate.of([100, 2, 3, 4, 5, 6, 7, -50]).middle == 4.5
    assert Estimate.of([1, 2, 9]).middle == 4
    assert Estimate.of([0, 1]) == (0.5, 0, 1)
    assert Estimate.of([7]).text(1) == "7.0"
    assert [steps_to([(10, 1), (20, 5), (30, 2)], bar) for bar in (1, 5, 6)] == [10, 20, math.inf]
    steps, estimate = band([[(10, 0), (30, 4)], [(20, 4), (40, 8)]])
    assert (steps.tolist(), estimate.middle.tolist()) == ([20, 30, 40], [3, 5, 6])


def test_the_interval_covers_the_true_mean_about_95_times_in_100():
    estimate = Estimate.of(np.random.default_rng(0).normal(size=(20, 300)))
    assert 0.9 < np.mean((estimate.low < 0) & (estimate.high > 0)) < 0.98


def test_runs_are_grouped_by_their_settings(capsys):
    for seed, last in enumerate([10, 20, 30, 1000]):
        write_run(f"a{seed}", [0, 25, last], seed, gamma=0.9, save_memory=seed % 2 == 0)
    write_run("b", [50, 40], gamma=0.5)
    write_run("c", [1], algorithm="DQN", buffer_size=5)
    write_run("d", [0.9], env="Other-v0")
    write_run("twin", [50, 40], gamma=0.5)
    write_run("empty", [])
    main(["report", "--threshold", "30"])
    columns = ("task", "group", "runs", "final_iqm", "best_iqm", "runs_reaching", "median_steps_to_threshold")
    assert [[row[name] for name in columns] for row in rows()] == [
        ["Other-v0", "PPO", "1", "0.9", "0.9", "0", ""],
        ["Task-v0", "PPO, gamma=0.5", "1", "40", "50", "1", "100"],
        ["Task-v0", "PPO, gamma=0.9", "4", "25", "27.5", "2", ""],
        ["Task-v0", "DQN", "1", "1", "1", "0", ""],
    ]
    assert len(rows("report-curves.csv")) == 16
    output = capsys.readouterr().out
    assert all(
        text in output for text in ("25.00 (10.00 to 1,000.00)", "never (2 of 4)", "twin repeats", "empty has no")
    )


def test_runs_that_start_from_their_own_clones_are_one_group():
    for seed in (0, 1):
        clone = write_run(f"run{seed}/first/clone", [1], seed, algorithm="BC")
        write_run(f"run{seed}", [seed], seed, init_from=str(clone / "checkpoints/best.ckpt"))
    main(["report"])
    assert [(row["group"], row["runs"]) for row in rows()] == [("PPO", "2")]


def test_a_resume_replaces_what_a_killed_run_logged_and_a_cut_file_reads():
    folder = write_run("a", [1, 2, 3])
    write_run("a", [5], steps=[200])
    assert logs.curve_of(folder, "eval/return") == [(100, 1), (200, 5)]
    folder = write_run("b", [1, 2, 3])
    (file,) = folder.glob("events.*")
    file.write_bytes(file.read_bytes()[:-9])
    assert logs.curve_of(folder, "eval/return") == [(100, 1), (200, 2)]


def test_runs_from_python_are_read_from_either_logger():
    agents = [fit(make("PPO", seed), logger=kind("logs")) for seed, kind in enumerate((TensorBoardLogger, CSVLogger))]
    main(["report", "logs"])
    (row,) = rows()
    assert (row["task"], row["group"], row["runs"]) == ("toys/Guess-v0", "PPO", "2")
    assert float(row["final_iqm"]) == pytest.approx(np.mean([agent.last_evaluation["return"] for agent in agents]))


def test_the_page_stands_alone_and_users_text_stays_text(capsys):
    odd = "<script>alert(1)</script> | $\\frac$ \x1b[31m 日本"
    write_run("a", [1, 2], env="=1+1", note=odd)
    write_run("b", [1, 3], env="=1+1", note="_plain")
    main(["report"])
    tags, texts = [], []
    parser = HTMLParser()
    parser.handle_starttag, parser.handle_data = (
        lambda tag, attributes: tags.append((tag, dict(attributes))),
        texts.append,
    )
    parser.feed(Path("report.html").read_text(encoding="utf-8"))
    assert odd in texts
    assert not {"script", "link", "a"} & {tag for tag, _ in tags}
    assert [attributes["src"][:18] for tag, attributes in tags if tag == "img"] == ["data:image/svg+xml"]
    assert {row["task"] for row in rows()} == {"'=1+1"}
    assert r"</script> \| $\frac$ \x1b[31m" in capsys.readouterr().out


def test_it_replaces_an_earlier_report_and_nothing_else():
    write_run("a", [1])
    code = "import sys; from rl_lightning.cli import main; main(['report']); print('torch' in sys.modules)"
    assert python("-c", code).endswith("False\n")
    main(["report"])
    Path("report.csv").write_text("mine")
    with pytest.raises(SystemExit, match="2"):
        main(["report"])
    assert Path("report.csv").read_text() == "mine"


@pytest.mark.parametrize(
    ("options", "message"),
    [(["absent"], "no folder"), (["--metric=eval/retrun"], "Did you mean eval/return"), (["--output=a.pdf"], ".html")],
)
def test_mistakes(options, message, capsys):
    write_run("a", [1])
    with pytest.raises(SystemExit, match="2"):
        main(["report", *options])
    assert message in capsys.readouterr().err


def test_linked_runs_count_once_and_circles_end(caplog):
    for seed, name in enumerate(("given/own", "apart/linked", "apart/many/deep", "unasked")):
        write_run(name, [seed], None)
    links = {"a": "../apart/linked", "b": "../apart/linked", "c": "../apart/many", "d": "own", "self": ".", "up": ".."}
    for name, target in (links | {"loop": "loop", "broken": "absent", "c/back": "../../given"}).items():
        Path("lightning_logs/given", name).symlink_to(target)
    main(["report", "lightning_logs/given", "lightning_logs/apart/linked"])
    assert sorted(row["value"] for row in rows("report-curves.csv")) == ["0.0", "1.0", "2.0"]
    assert "broken is a link that leads nowhere" in caplog.text


FOREIGN = {
    "no trainer": "trainer: ppo\nmodel: {class_path: PPO}",
    "no model": "lr: 3",
    "odd monitor": "model: {}\nmonitor: [a]\nseed_everything: {a: b}",
    "a list": "- 1",
    "a bad date": "model: {since: 2020-13-45}",
    "dates as keys": "model: {a: [{2020-01-01: 1}]}",
    "a tag": "model: !!python/object/apply:os.getcwd []",
    "huge": "model: {a: " + "x" * 2**21 + "}",
    "deep": "model: " + "[" * 2000 + "]" * 2000,
    "circular": "model: &a {x: *a}",
    "aliases": "model:"
    + "".join(f"\n  a{i}: &a{i} [{', '.join([f'*a{i - 1}' if i else 'x'] * 9)}]" for i in range(12)),
    "merges": "a0: &a0 {x: 1}" + "".join(f"\na{i + 1}: &a{i + 1} {{<<: [*a{i}, *a{i}, *a{i}]}}" for i in range(30)),
}


@pytest.mark.parametrize("name", ["config.yaml", "hparams.yaml"])
def test_other_programs_settings_spoil_no_report(name, capsys):
    write_run("own", [7], init_from="lightning_logs/aliases/checkpoints/best.ckpt")
    for kind, text in FOREIGN.items():
        (write_run(kind, [1]) / "config.yaml").unlink()
        Path("lightning_logs", kind, name).write_text(text)
    main(["report"])
    assert [(row["runs"], row["final_iqm"]) for row in rows() if row["task"] == "Task-v0"] == [("1", "7")]
    assert {row["runs"] for row in rows()} == {"1"}
    told = capsys.readouterr().out + Path("report-curves.csv").read_text()
    assert all(f"lightning_logs/{kind}" in told for kind in FOREIGN)


def test_emoji_in_paths_reach_the_files_also_where_the_terminal_lacks_them(monkeypatch):
    write_run("🚀 [1]/a", [1], env="🎲-v0")
    write_run("🚀 [1]/b", [2], env="🎲-v0", note="\ud83d")
    monkeypatch.setattr(sys, "stdout", terminal := io.TextIOWrapper(io.BytesIO(), "ascii"))
    main(["report", "lightning_logs/🚀 [1]", "--output=📈.html"])
    assert {row["run"] for row in rows("📈-curves.csv")} == {"lightning_logs/🚀 [1]/a", "lightning_logs/🚀 [1]/b"}
    assert rb"\U0001f3b2-v0" in terminal.buffer.getvalue()


def test_runs_are_read_at_a_url(bucket):
    url = f"{bucket}/my 🚀"
    for seed in (0, 1):
        write_run(f"run{seed}/first/clone", [1], seed, algorithm="BC")
        write_run(f"run{seed}", [2, 4 + seed], seed, init_from=f"{url}/run{seed}/first/clone/checkpoints/best.ckpt")
    fsspec.url_to_fs(url)[0].put("lightning_logs/", url, recursive=True)
    Path("lightning_logs").rename("gone")
    main(["report", url, f"{url}/run0"])
    assert [(row["group"], row["runs"], row["final_iqm"]) for row in rows()] == [("PPO", "2", "4.5")]
    assert sorted(path.name for path in Path().iterdir() if path.is_dir()) == ["gone"]
