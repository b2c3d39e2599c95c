"""Logs as people save them read like clean ones, and anything doubtful is refused with its row."""

import gzip
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces

import rl_lightning as rl
from rl_lightning.memory.logs import csv_file, table
from tests import toys
from tests.offline.logs import CLEAN, frame

DATA = Path(os.environ.get("RL_LIGHTNING_DATA", ".")).absolute()
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
NUMBERED = CLEAN.replace("left", "0").replace("right", "1").replace("wait", "2")


def load(text, encoding="utf-8", **options):
    Path("log.csv").write_bytes(text.encode(encoding))
    return rl.Demonstrations.load("log.csv", **options)


def assert_clean(log):
    assert log.observation.tolist() == [[0.5, 1], [1.5, 2], [2.5, 3], [2.5, 3], [3.5, 4], [4.5, 5], [4.5, 5]]
    assert (log.action.tolist(), log.reward.tolist()) == ([0, 1, 0, 1, 2], [1.5, 0, -1.25, 2, 3])
    assert (log.length.tolist(), log.terminated.tolist()) == ([3, 2], [True, False])
    assert log.last_observed.tolist() == [True, False]


def reordered(text, *order):
    lines = text.splitlines(keepends=True)
    return "".join(lines[i] for i in (0, *order))


FORMS = {
    "clean": CLEAN,
    "numbers": NUMBERED,
    "capitals": CLEAN.upper(),
    "mixed case of one word": CLEAN.replace("left", " Left ", 1),
    "other letters and a full stop": CLEAN.replace("left", "ｌｅｆｔ.", 1),
    "decimal comma": EUROPEAN,
    "quoted decimal comma": "".join('"' + line.replace(";", '","') + '"\n' for line in EUROPEAN.splitlines()),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", " | "),
    "spaces": CLEAN.replace(",", "  "),
    "byte-order mark": "\ufeff" + CLEAN,
    "windows": CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "title": "Reward and action, by episode;;\n\n" + EUROPEAN,
    "empty rows": NUMBERED.replace("\nb", "\n\n,,,,,,\n  \nb") + "\n\n",
    "joined files": CLEAN.replace("b,3.5", "\ufeff" + CLEAN.splitlines()[0] + "\nb,3.5"),
    "trailing separators": CLEAN.replace("0\n", "0,\n"),
    "words for flags": CLEAN.replace(",0,0\n", ",no,FALSE\n")
    .replace(",1,0\n", ",Yes,n\n")
    .replace(",0,1\n", ",0,TRUE\n"),
    "minus sign": CLEAN.replace("-", "−"),
    "other spellings": CLEAN.replace("obs_0,obs_1", "Observation 0,Obs[1]").replace("episode", "Episode ID"),
    "mixed episodes": reordered(CLEAN, 1, 4, 2, 5, 3),
    "no episode": "".join(line.partition(",")[2] for line in CLEAN.splitlines(keepends=True)),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("cells", [2**20, 14])
def test_every_way_to_save_a_table_reads_alike(form, cells, monkeypatch):
    monkeypatch.setattr(table, "_CELLS_AT_ONCE", cells)
    assert_clean(log := load(FORMS[form]))
    assert log.action.dtype == np.int64


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_words_keep_their_letters(encoding):
    assert load(CLEAN.replace("wait", "Zögern"), encoding).layout["actions"] == ["left", "right", "Zögern"]


def test_other_containers_read_alike():
    Path("log.csv.gz").write_bytes(gzip.compress(CLEAN.encode()))
    data = pd.read_csv("log.csv.gz")
    for source in ("log.csv.gz", data, data.set_index("episode"), data.convert_dtypes(), data.astype("category")):
        assert_clean(rl.Demonstrations.load(source))
    arrays = {"observations": data[["obs_0", "obs_1"]].to_numpy(), "actions": [0, 1, 0, 1, 2], "rewards": data.reward}
    arrays |= {"terminals": data.terminated, "timeouts": data.truncated}
    np.savez("d4rl.npz", **arrays)
    for log in (
        rl.Demonstrations.load(arrays),
        rl.Demonstrations.load("d4rl.npz"),
        rl.Demonstrations.from_steps(**arrays),
    ):
        assert_clean(log)
    pytest.importorskip("pyarrow")
    data.to_parquet("log.parquet")
    data.assign(obs=list(arrays["observations"])).drop(columns=["obs_0", "obs_1"]).to_parquet("lists.parquet")
    assert_clean(rl.Demonstrations.load("log.parquet"))
    assert_clean(rl.Demonstrations.load("lists.parquet"))


def test_a_saved_table_keeps_its_names_and_what_is_unknown():
    (log := load(CLEAN)).save("log.npz")
    assert_clean(again := rl.Demonstrations.load("log.npz"))
    assert again.layout == log.layout


@pytest.mark.parametrize("seed", range(5))
def test_random_episodes_survive_a_shuffled_file(seed):
    log = rl.record(toys.guess_box_expert, "toys/Guess-v0", env_kwargs={"continuous": True}, seed=seed, epsilon=0.5)
    rows = frame(log, next_observation=True)
    rows = rows.assign(step=rows.groupby("episode").cumcount()).sample(frac=1, random_state=seed)
    rows.sample(frac=1, axis=1, random_state=seed).to_csv("log.csv", sep=";", decimal=",", index=False)
    episodes = list(log)
    for number, found in zip(rows.episode.unique(), rl.Demonstrations.load("log.csv"), strict=True):
        for name, field in episodes[number].items():
            if name != "success":
                np.testing.assert_array_equal(np.ravel(found[name]), np.ravel(field))


@pytest.mark.parametrize(
    "columns",
    [
        {"episode": "patient", "observation": ["Age", "pulse"], "action": "dose", "terminated": "done"},
        {"episode": "PATIENT", "obs": ["ag*", "pulse"], "action": "dose", "terminated": "done"},
        {"patient": "episode", "age": "obs_0", "pulse": "obs_1", "dose": "action", "done": "terminated"},
    ],
)
def test_columns_maps_other_names_either_way_round(columns):
    text = "patient,Age,pulse,dose,reward,done,truncated\n" + CLEAN.partition("\n")[2]
    assert_clean(load(text, columns=columns))


def test_numbered_entries_are_in_the_order_of_their_numbers():
    log = load("obs_1,obs_10,obs_2,action,terminated\n1,10,2,0,1\n")
    assert log.observation[0].tolist() == [1, 2, 10]


@pytest.mark.parametrize(("days", "said"), [("123", ""), ("112", "have the time of another"), ("124", "uneven")])
def test_times_that_are_equal_or_uneven_get_a_note(days, said):
    rows = "".join(f"2024-01-0{day},{i},0,{int(i == 2)}\n" for i, day in enumerate(days))
    notes = load(f"step,obs,action,terminated\n{rows}").notes
    assert [said in note for note in notes] == [True] * bool(said)


def test_dates_put_an_episodes_rows_in_order():
    text = "episode,Date,obs,action\n1,2024-03-09 08:00,2,0\n1,2024-01-01,1,0\n1,2024-03-10,3,0\n"
    for log in (
        load(text, columns={"step": "date"}),
        rl.Demonstrations.load(pd.read_csv("log.csv").assign(step=lambda x: pd.to_datetime(x.Date, format="mixed"))),
    ):
        assert log.observation.ravel().tolist() == [1, 2, 3, 3]


def test_a_column_has_one_role_and_names_may_differ_by_a_sign():
    text = "CD4+,CD4-,CD4 outcome,action,terminated\n1,2,3,0,1\n"
    assert load(text, columns={"observation": ["CD4-", "CD4+"]}).observation[0].tolist() == [2, 1]
    with pytest.raises(rl.SettingError, match="'CD4 outcome' twice"):
        load(text, columns={"observation": "cd4*", "reward": "CD4 outcome"})


def test_a_cell_may_have_lines_of_its_own():
    assert_clean(load("note," + CLEAN.replace("\n", '\n"seen, at 5,\nagain",').removesuffix('"seen, at 5,\nagain",')))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("size", range(100, 104))
def test_a_file_goes_on_beyond_the_part_that_is_looked_at(encoding, size, monkeypatch):
    monkeypatch.setattr(csv_file, "_HEAD_BYTES", size)
    assert load("action,obs,terminated\n" + "über,1,1\n" * 30, encoding).layout["actions"] == ["über"]


def test_thousands_are_read_once_the_decimal_mark_is_plain():
    assert (log := load(EUROPEAN.replace(";3;0;1", ";1.234;0;1"))).reward[-1] == 1234
    assert "1.234 and the like count as thousands" in log.notes[0]
    assert load(CLEAN.replace(",3,0,1", ',"1,234.5",0,1')).reward[-1] == 1234.5


def test_whatever_is_left_out_or_assumed_is_said():
    text = "note," + CLEAN.replace("\n", "\nx,").removesuffix("x,").replace(",0,1\n", ",0,0\n\n")
    said = " ".join(load(text).notes)
    for words in ("1 empty row", "not used: 'note'", "1 episode(s) end without", "last row of 1 truncated"):
        assert words in said


WITH_NEXT = "episode,obs,next_obs,action,terminated\n1,1,2,0,0\n1,2,3,1,0\n1,4,,0,1\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Title\n\n" + CLEAN.replace("1.5,2", ",2"), "row 5: 'obs_0' has a gap. Fill it in"),
        (CLEAN.replace("b,4.5,5,wait", "\nb,4.5,5,"), "row 7: 'action' has a gap"),
        (CLEAN.replace("-1.25", "NaN"), "row 4: 'reward' has a gap"),
        (CLEAN.replace("wait", "#N/A"), "row 6: 'action' has a gap, '#N/A'.*action_names"),
        ("obs;action;terminated\n950;a;0\n1.200;b;1\n", "row 3: the point in '1.200' may mark decimals or thousands"),
        ('obs,action,terminated,note\n1,0,1,"see\n2,1,1,\n3,0,1,2"\n', "row 2: a quote opens here"),
        ("obs,action,terminated\n1,0,1\nobs,action,terminated,reward\n1,0,1,5\n", "row 2: this looks like a step"),
        ("obs,action,terminated\n1,0,1\nobs,action,terminated,note\n1,0,1,x\n", "row 3: there are more cells"),
        ("obs,action,terminated\n1,0,1\nobs,terminated,action\n1,1,0\n", "row 3: this header differs"),
        ("step,obs,action,terminated\n2024-02-01,1,0,0\n2024-01-01,1,0,1\n", "row 3: its time lies before"),
        ("step,obs,action,terminated\n2024-01-01,1,0,0\n2024-01-01,1,0,1\n", "row 3: it has the time, .* of row 2"),
        ("step,obs,action,terminated\n01/02/2024,1,0,1\n", "row 2: 'step' has '01/02/2024'.*oldest first"),
        (CLEAN.replace("\nb,4.5", "\n,4.5"), "row 6: 'episode' has a gap"),
        (CLEAN.replace(",3,0,1", ",3"), "row 6: 'terminated' has a gap"),
        (CLEAN.replace("2.5", "1e99"), "row 4: 'obs_0' has '1e.99', and needs one finite number"),
        (CLEAN.replace("2.5", "high"), "row 4: 'obs_0' has 'high'.*column of 0 and 1"),
        (CLEAN.replace("2.5", "2,5"), "row 4: there are more cells"),
        (EUROPEAN.replace("2,5", "2.5"), "row 4: 'obs_0' has '2.5'.*decimal comma"),
        ('obs,action,terminated\n"1,234",0,1\n', "row 2: 'obs' has '1,234'.*no thousands"),
        (CLEAN.replace(",1,0\n", ",2,0\n"), "row 4: 'terminated' has '2', and needs true or false"),
        (NUMBERED.replace("3,0,-1.25", "3,l,-1.25"), "row 4: 'action' has 'l', and needs numbers or words"),
        (CLEAN.replace("right,0,0,0", "right,0,1,0"), "row 3: the episode ends here, and goes on in row 4"),
        (WITH_NEXT, "row 3: the next observation is not the observation of row 4, so there is a gap"),
        ("episode,step,obs,action\n1,0,1,0\n1,1,1,0\n1,3,1,0\n", "row 4: step 3 follows step 1"),
        ("obs,action,propensity,terminated\n1,0,0,1\n", "row 2: 'propensity' has '0', and needs a probability"),
        (CLEAN.replace("reward", "action_cost"), "'action', 'action_cost', so its action is ambiguous"),
        (CLEAN.replace("obs_1", "OBS_0"), "both 'obs_0' and 'OBS_0'"),
        (CLEAN.replace("terminated", "done"), "'done' does not say how an episode ends"),
        ("obs,action\n1,0\n", "does not say where its episodes end"),
        (CLEAN.replace("obs_", "x"), "has no observation. Its columns are 'episode', 'x0'"),
        (CLEAN.partition("\n")[0], "has no rows"),
        ("", "is empty"),
    ],
)
def test_a_doubtful_table_is_refused_with_its_row_and_a_remedy(text, message):
    with pytest.raises(rl.SettingError, match=message):
        load(text)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"reward": [0, np.nan]}, "row 1: reward needs finite numbers"),
        ({"reward": [0]}, "one row for each step"),
        ({"terminated": [0, 0.5]}, "row 1: terminated needs true or false"),
        ({"rewrd": [0, 1]}, "Did you mean reward"),
    ],
)
def test_doubtful_arrays_are_refused(change, message):
    with pytest.raises(rl.SettingError, match=message):
        rl.Demonstrations.from_steps(**{"observation": [[0], [1]], "action": [0, 1], "terminated": [0, 1]} | change)


def space_of(actions, **settings):
    header = "action_x,action_y" if "," in actions[0] else "action"
    Path("log.csv").write_text(f"obs,{header}\n" + "".join(f"0,{each}\n" for each in actions))
    return rl.BC(demonstrations="log.csv", columns={"terminated": True}, **settings).action_space


@pytest.mark.parametrize(
    ("actions", "settings", "space"),
    [
        (["0", "1", "3"], {}, spaces.Discrete(4)),
        (["1", "2"], {}, spaces.Discrete(2, start=1)),
        (["yes", "No"], {}, spaces.Discrete(2)),
        (["None", "a", "b"], {}, spaces.Discrete(3)),
        (["-1", "0.5"], {}, spaces.Box(-1, 0.5, (1,))),
        (["0,1.5", "2,3"], {}, spaces.Box(np.float32([0, 1.5]), np.float32([2, 3]))),
        (["0.0", "2.0"], {"action_type": "continuous"}, spaces.Box(0, 2, (1,))),
        (["-1", "0", "1"], {"action_type": "discrete"}, spaces.Discrete(3, start=-1)),
        (["0", "50", "500"], {"action_type": "discrete"}, spaces.Discrete(3)),
        (["NA", "b"], {"action_names": ["b", "NA"]}, spaces.Discrete(2)),
        (["0,1", "2,0"], {"action_type": "discrete"}, spaces.MultiDiscrete([3, 2])),
        (["0", "2.5"], {"action_names": [0, 2.5, 250]}, spaces.Discrete(3)),
        (["stop", "5"], {"action_type": "discrete"}, spaces.Discrete(2)),
    ],
)
def test_the_action_space_that_is_inferred(actions, settings, space):
    assert space_of(actions, **settings) == space


@pytest.mark.parametrize("actions", [["0.0", "1.0"], ["0", "50", "500"], ["-1", "0", "1"], ["0,1", "1,0"]])
def test_whole_numbers_that_may_be_amounts_are_refused(actions):
    with pytest.raises(rl.SettingError, match='log.csv, row 2: the action .* is ambiguous.*action_type="discrete"'):
        space_of(actions)


def test_the_imitation_packages_file_is_read_without_its_pickle():
    arrays = {"obs": np.zeros((11, 2)), "acts": np.arange(8) % 2, "rews": np.ones(8), "indices": [3, 5]}
    np.savez("final.npz", **arrays, terminal=[True] * 3, infos=np.array([{}] * 8))
    log = rl.Demonstrations.load("final.npz")
    assert (log.length.tolist(), log.terminated.tolist()) == ([3, 2, 3], [False, True, False])
    assert "2 episodes of 3 steps" in log.notes[0]


@pytest.mark.parametrize(
    ("name", "episodes", "steps", "mean"), [("cartpole", 57, 26_964, 473), ("pendulum", 56, 11_200, -189.4)]
)
def test_the_imitation_packages_own_logs(name, episodes, steps, mean):
    if not (file := DATA / "expert-logs" / f"imitation-{name}.npz").exists():
        pytest.skip(f"needs expert-logs/{file.name} in $RL_LIGHTNING_DATA")
    log = rl.Demonstrations.load(file)
    assert (len(log), log.length.sum()) == (episodes, steps)
    assert log.reward.sum() / episodes == pytest.approx(mean, abs=0.1)
    assert (log.terminated == (log.length < log.length.max())).all()
