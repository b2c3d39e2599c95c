import json
import os
import re
from pathlib import Path

import pandas as pd
import pytest

import rl_lightning as rl
from rl_lightning import metareasoning as meta
from rl_lightning.cli import main
from rl_lightning.envs import MouselabEnv
from rl_lightning.files import locate
from tests.helpers import ROOT, fit, saved

ENV = MouselabEnv("312-const")
GREEDY = meta.MetaGreedyPolicy(ENV)
RECORDS = [
    {"participant": 1, "condition": "constant", "clicks": [9, 5], "revealed": [-5, 10], "score": 6.5},
    {"participant": 2, "condition": "constant", "clicks": [], "revealed": [], "score": -3},
]
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)
REAL = ROOT / os.environ.get("RL_LIGHTNING_DATA", "") / "mouselab/human_clicks.jsonl"


def command(text):
    main(["metareasoning", *text.split()])


@pytest.mark.parametrize("name", ["r.csv", "r.csv.gz"])
def test_on_policy_rollouts(name):
    rows = meta.write_rollouts(name, ENV, GREEDY, instances=20, repeats=3, seed=5)
    table = pd.read_csv(name)
    assert len(table) == rows
    assert table.is_stop.sum() == 60
    assert set(table.format_version) == {1}
    for (instance, _), episode in table.groupby(["instance", "repeat"]):
        ENV.reset(seed=5 + int(instance))
        rewards = []
        for row in episode.itertuples():
            assert row.belief == ENV.encode()
            found = row.voi_myopic, row.vpi_action, row.vpi_full, row.stop_value
            assert found == pytest.approx(meta.features(ENV, row.belief, row.action))
            rewards.append(ENV.step(row.action)[1])
        assert episode.return_to_go.tolist() == pytest.approx([sum(rewards[i:]) for i in range(len(rewards))])


def test_rollouts_from_pairs_estimate_q():
    solution, belief = meta.solve(ENV), {1: 10, 3: -5, 5: 5, 6: 5, 9: -10, 10: -10, 11: 5}
    meta.write_rollouts("r.csv", ENV, solution.policy, pairs=[(belief, 13), (belief, 12), (ENV.encode(belief), 12)])
    table = meta.read_rollouts("r.csv")
    stop, click = (table[(table.pair == pair) & (table.step == 0)].return_to_go for pair in (0, 1))
    assert stop.tolist() == [10] * 300
    assert click.mean() == pytest.approx(14.046875, abs=3 * click.sem())
    assert table.pair.max() == 1
    assert table.belief.str.startswith("0 10 ").all()


def test_regression_recovers_a_linear_q():
    meta.write_rollouts("r.csv", ENV, meta.MaxQPolicy(ENV, (1, 1, 0, 0, 1), epsilon=0.5), instances=50, repeats=2)
    table = pd.read_csv("r.csv")
    gains = 0.5 * table.voi_myopic + 0.3 * table.vpi_action + 0.2 * table.vpi_full
    table["return_to_go"] = gains - 3 * (1 - table.is_stop) + table.stop_value
    fitted = meta.regress(pd.concat([table.assign(return_to_go=table.return_to_go + noise) for noise in (1, -1)]))
    assert fitted["theta"] == pytest.approx([3, 0.5, 0.3, 0.2, 1])
    assert fitted["mean_absolute_error"] == pytest.approx(0, abs=1e-9)  # against means, so the noise cancels


@pytest.mark.parametrize(
    ("change", "message"),
    [({"format_version": 2}, "has format 2"), ({"cost": "x"}, "no number for cost in line 2")],
)
def test_bad_rollouts(change, message):
    meta.write_rollouts("r.csv", ENV, GREEDY, instances=1)
    pd.read_csv("r.csv").assign(**change).to_csv("r.csv", index=False)
    with pytest.raises(rl.SettingError, match=message):
        meta.regress("r.csv")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        LINES,
        "Pilot study\r\n\r\n" + LINES.upper().replace("\n", "\r\n\r\n"),
        json.dumps(RECORDS, indent=2),
        'participant,condition,clicks,revealed,score\n1,constant,"[9, 5]","[-5, 10]",6.5\n2,constant,[],[],(3)\n',
        "Clicks, revealed in May\n;;;\n Score;CLICKS;Revealed ;Condition;Participant\n"
        "6,5;9,5;-5,10;Constant;1\n;;;\n-3;;;constant;2",
        "sep=\t\rparticipant\tclicks\trevealed\tcondition\tscore\t\r"
        "1\t9 5\t\u22125.0 10\tconstant\t6.5\t\r2\tNA\tNA\tconstant\t-3",
        "participant|clicks|revealed|condition|score\n1|9;5|-5,0;10|constant|6.5\n"
        'participant|clicks|revealed|condition|score\n2|||"constant"|-3',
    ],
)
def test_clicks_as_experimenters_save_them(text, encoding):
    Path("clicks.txt").write_bytes(text.encode(encoding))
    trials = meta.read_clicks("clicks.txt", "Constant")
    assert [trial[:5] for trial in trials] == [("1", "constant", [9, 5], [-5, 10], 6.5), ("2", "constant", [], [], -3)]
    assert [action for _, action in trials[0].pairs(ENV)] == [9, 5, 13]
    assert trials[0].pairs(ENV)[1][0] == "0 _ _ _ _ _ _ _ _ -5 _ _ _"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (LINES + '{"clicks": [1', "line 3: this record is not valid JSON"),
        (LINES.replace("\n", "\r") + '{"clicks": [1]}', "line 3: there is no revealed"),
        ("clicks,revealed\n\n1 2,5", "line 3: there are 2 clicks, but 1"),
        ("clicks,revealed\n1 1,5 5", "line 2: clicks must be different"),
        ("clicks,revealed\n1,five", "line 2: revealed must hold numbers"),
        ("clicks,revealed\n[1,2],[5,5]", "line 2: 4 cells for 2 columns"),
        ("clicks,revealed\n1,7", "line 2: The reward of node 1 must be one of"),
        ("clicks,revealed\n", "holds no record"),
        ("", "neither JSON Lines"),
    ],
)
def test_bad_clicks(text, message):
    Path("clicks.csv").write_text(text)
    with pytest.raises(rl.SettingError, match=re.escape(message)):
        meta.compare_people(ENV, meta.read_clicks("clicks.csv"))


TABLE = 'participant,clicks,revealed,score\np1,"[1, 2]","[10, 5]",12\np2,[9],[5],4\n'


@pytest.mark.parametrize(
    "rows",
    [
        "Total,,,16",
        ",,TOTAL:,16",
        "p2 Total,0,0,4\nGrand Total,0,0,16",
        "Mean,1.5,7.5,8\nSD,,,5.66\nMax,,,12",
        "\nGesamt,,,16",
    ],
)
def test_summary_rows_are_no_trials(rows, caplog):
    Path("clicks.csv").write_text(TABLE + rows)
    assert [trial.score for trial in meta.read_clicks("clicks.csv")] == [12, 4]
    assert "is a summary, and is left out" in caplog.text


@pytest.mark.parametrize("row", [",,,7", "Razem,,,16", "Snitt,,,8", "Max,,,12", "Source: lab", "Total,10,15,16"])
def test_a_row_that_may_be_a_summary_is_refused(row):
    Path("clicks.csv").write_text(TABLE + row)
    with pytest.raises(rl.SettingError, match="line 4: this row may be a summary"):
        meta.read_clicks("clicks.csv")


@pytest.mark.parametrize(
    "rows", ["Total,[],[],16", "Max,9,5,1\nMax,,,3", "p3,,,5", "p2,,,16", "low mean,1 2,5 5,0\nlow mean,,,1"]
)
def test_trials_that_resemble_summaries_count(rows):
    Path("clicks.csv").write_text(TABLE + rows)
    assert len(meta.read_clicks("clicks.csv")) == 2 + len(rows.splitlines())


@pytest.fixture
def rollouts():
    meta.write_rollouts("r.csv", ENV, GREEDY, instances=3, repeats=1)
    return meta.read_rollouts("r.csv")


@pytest.mark.parametrize(
    "saving",
    [
        {"sep": ";"},
        {"sep": ";", "decimal": ",", "encoding": "utf-8-sig", "lineterminator": "\r\n"},
        {"sep": "\t", "decimal": ",", "encoding": "utf-16"},
        {"decimal": ","},
        {"sep": ";", "decimal": ",", "compression": "gzip"},
        {"compression": "zip"},
    ],
)
def test_rollouts_as_spreadsheets_save_them(saving, rollouts):
    name = "s.csv" + {"gzip": ".gz", "zip": ".zip", None: ""}[saving.get("compression")]
    rollouts.to_csv(name, index=False, **saving)
    pd.testing.assert_frame_equal(meta.read_rollouts(name), rollouts)


def test_rollouts_with_a_title_and_a_total(rollouts):
    header, *rows = Path("r.csv").read_text().splitlines()
    Path("s.csv").write_text("\n".join(["Pilot", "", header.upper(), *rows, ",,,", header, "Total,,,,,,99"]))
    pd.testing.assert_frame_equal(meta.read_rollouts("s.csv"), rollouts)


@pytest.mark.parametrize(
    ("cells", "others", "message"),
    [
        ({"cost": "1,5"}, {}, "both commas and points.*1,5 for cost in line 3"),
        ({"cost": "1.234,5"}, {}, "both commas and points.*in line 3"),
        ({"cost": "1,234"}, {"float_format": "%.0f"}, "1,234 for cost in line 3, where the comma may be"),
        ({"belief": ""}, {}, "no belief in line 3"),
        ({"format_version": 2}, {}, "format 2 in line 3"),
    ],
)
def test_doubtful_rollouts_are_refused_by_line(cells, others, message, rollouts):
    rollouts.to_csv("s.csv", index=False, **others)
    table = pd.read_csv("s.csv", dtype=object)
    table.loc[1, list(cells)] = list(cells.values())
    table.to_csv("s.csv", sep=";", index=False)
    with pytest.raises(rl.SettingError, match=message):
        meta.read_rollouts("s.csv")


@pytest.mark.parametrize("name", ["r.csv", "r.csv.gz"])
def test_tables_take_urls(name, rollouts, tmp_path):
    url = f"memory://{tmp_path.name}/{name}"
    meta.write_rollouts(url, ENV, GREEDY, instances=3, repeats=1)
    assert meta.regress(url) == meta.regress(rollouts)
    locate(f"{url}.clicks").write_text(LINES)
    assert [trial.clicks for trial in meta.read_clicks(f"{url}.clicks")] == [[9, 5], []]
    assert os.listdir() == ["r.csv"]


def test_people_who_stop_at_once_give_up_everything():
    Path("clicks.csv").write_text("clicks,revealed,score\n,,4\n")
    found = meta.compare_people(ENV, meta.read_clicks("clicks.csv"))
    assert found == pytest.approx({"optimal": 8.879118, "score": 4, "expected": 0, "optimal_choices": 0})


@pytest.mark.skipif(not REAL.exists(), reason="needs mouselab/human_clicks.jsonl under $RL_LIGHTNING_DATA")
def test_the_real_clicks():
    trials = meta.read_clicks(REAL, "constant")
    assert (len(trials), sum(len(trial.clicks) for trial in trials)) == (1530, 6076)
    found = meta.compare_people(ENV, trials)
    assert found["score"] == pytest.approx(6.535, abs=1e-3)
    assert found["expected"] == pytest.approx(6.241, abs=0.6)  # the mean stop value less clicks, which has luck in it


def test_commands(capsys):
    settings = {"n_candidates": 2, "n_instances": 9, "rescoring_instances": 9, "eval_episodes": 0}
    saved(agent := fit(rl.BMPS("rl_lightning/Mouselab-v0", env_kwargs={"preset": "312-const"}, **settings)))
    Path("clicks.jsonl").write_text(LINES)
    command("rollouts --ckpt_path agent.ckpt --instances 4 --preset small --cost 0.1")
    assert f"from seed {agent.run.seed + 999}" in capsys.readouterr().out
    assert pd.read_csv("rollouts.csv").belief[0] == "0 _ _ _ _ _ _"
    kept = Path("rollouts.csv").read_bytes()
    for options, message in (("agent.ckpt", "--overwrite"), ("none.ckpt --overwrite", "no checkpoint file")):
        with pytest.raises(SystemExit):
            command(f"rollouts --ckpt_path {options}")
        assert message in capsys.readouterr().err
    assert Path("rollouts.csv").read_bytes() == kept
    command("rollouts --ckpt_path agent.ckpt --clicks clicks.jsonl --repeats 5 --overwrite")
    command("regress rollouts.csv")
    assert "over 4 pairs" in capsys.readouterr().out
    command("people clicks.jsonl --ckpt_path agent.ckpt")
    output = capsys.readouterr().out
    assert "8.879  100.0%  Optimal" in output
    assert re.search(f"{meta.exact_value(ENV, agent):.3f} .* agent.ckpt", output)
