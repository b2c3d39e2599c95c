import re
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import rl_lightning as rl
from rl_lightning.envs import PuzzleEnv, PuzzleVectorEnv
from rl_lightning.envs.puzzle.levels import NAMES


def started(*rows, seed=0, **kwargs):
    env = PuzzleEnv("\n".join(rows) + "\n", render_mode="ansi", **kwargs)
    env.reset(seed=seed)
    return env


def play(env, moves):
    return [env.step("RDLU".index(move))[1] for move in moves]


def shown(env):
    return tuple(env.render().split())


def planes(env, observation):
    return dict(zip(env.layout["planes"], observation, strict=True))


def boards(level, n=200, **kwargs):
    env = PuzzleEnv(level, **kwargs)
    return [planes(env, env.reset(seed=seed)[0]) for seed in range(n)]


def test_gems_go_only_in_their_order():
    assert play(env := started("P21G"), "RRR") == [0, 0, 0]
    assert shown(env) == (".2.P",)
    assert play(started("P21G"), "RRLRR") == [0, 0, 0, 0, 1]


def test_a_gem_needs_only_its_direct_prerequisites_gone():
    env = started("P31G", "2...", "1 > 2 > 3")
    env.delete(4)
    play(env, "RL")
    assert shown(env)[0] == "P.1G"


def test_a_key_makes_one_of_the_other_colour():
    places = set()
    for seed in range(150):
        env = started("BPr....", "R......", *["......."] * 4, "......G", seed=seed)
        assert shown(env)[0] == "BPr...."
        seen = planes(env, env.step(0)[0])
        assert (seen["red_key"].sum(), seen["blue_key"].sum()) == (0, 1)
        places.add(tuple(np.argwhere(seen["blue_key"])[0]))
        play(env, "LL")
        assert shown(env)[0] == "BP....."  # the blue door is shut
        play(env, "DL")
        assert shown(env)[1] == "P......"  # and the red one open
    assert places == {(y, x) for x in range(3, 6) for y in range(2, 6)}


@pytest.mark.parametrize(
    ("before", "moves", "after"),
    [
        ("PYG", "R", ".PG"),  # a door without a key is open from the start
        ("PYGy", "R", "PYGy"),
        ("yPYG", "LRRL", ".PYG"),
        ("P:$G", "RRL", ".P.G"),
        ("P#G", "RUDL", "P#G"),
        ("PO .. Gc ##", "L", "P. .O G$ ##"),
        ("Pc .. Gc ##", "L", "P. .c Gc ##"),  # only a rock cracks it
        ("PO GO .. ##", "L", "P. GO .O ##"),
        ("PO.G ####", "RR", ".POG ####"),
        ("POO.G #####", "R", "POO.G #####"),
        ("PO.G #.##", "R", "P..G #O##"),  # an unsupported rock cannot be pushed
        ("P. O. G.", "D", "P. O. G."),
        ("P.O. G.O. ####", "L", "PO.. G.O. ####"),
        ("P#O.. G.O.. #####", "L", "P#.O. G.O.. #####"),
        ("#O P. G.", "R", "#. PO G."),  # the player cannot step under a falling rock
        ("#O P: G.", "RR", "#O .P G."),  # but supports one
        ("Pp.D.G", "RRRR", "...pPG"),
    ],
)
def test_objects(before, moves, after):
    play(env := started(*before.split()), moves)
    assert shown(env) == tuple(after.split())


@pytest.mark.parametrize(("board", "moves"), [("PG$", "RRL"), ("PGpD", "RRRLL"), ("PG1", "RRL"), ("PGc", "R")])
def test_the_goal_counts_only_once_all_is_done(board, moves):
    assert play(started(*board.split()), moves) == [0] * (len(moves) - 1) + ["c" not in board]


def test_monsters_show_their_heading_walk_straight_and_kill():
    outcomes = []
    for seed in range(300):
        env = started("P..M", "###G", seed=seed)
        seen = planes(env, env.step(2)[0])
        outcomes.append(next((name for name in seen if name.startswith("monster_") and seen[name].any()), "idle"))
        if outcomes[-1] == "monster_left":
            assert play(env, "LLL") == [0, 0, -1]
        elif outcomes[-1] != "idle":
            assert planes(env, observation := env.step(2)[0])["monster"][0, 3]
            assert not observation[-4:].any()
    assert all(40 < outcomes.count(outcome) < 80 for outcome in set(outcomes))
    assert len(set(outcomes)) == 5


def test_failure_skips_reactions_and_the_check_independently():
    wins = [play(started("P$G", seed=seed, failure_probability=0.5), "RR")[-1] for seed in range(600)]
    assert np.mean(wins) == pytest.approx(0.25, abs=0.05)


@pytest.mark.parametrize(("level", "limit"), [("strict5", 100), ("maze", 200)])
def test_time_limits_truncate(level, limit):
    (env := PuzzleEnv(level)).reset(seed=0)
    steps = [env.step(0) for _ in range(limit)]
    assert [step[3] for step in steps] == [False] * (limit - 1) + [True]
    assert steps[-1][2:] == (False, True, {"is_success": False})


@pytest.mark.parametrize(
    ("level", "means"),
    [
        ("diamonds1", {f"gem_{i}": 0.7 for i in range(1, 5)}),
        ("diamonds2", {f"gem_{i}": 0.75 for i in range(1, 7)}),
        ("diamonds3", {f"gem_{i}": 0.8 for i in range(1, 6)}),
        ("strict5", {f"gem_{i}": 1 for i in range(1, 6)}),
        ("doors-and-key", {"gold": 0.9, "yellow_key": 0.9, "yellow_door": 0.9 * 0.975 * 24 / 7}),
        ("lights1", {"gold": 0.8, "red_door": 0.8, "blue_door": 0.8, "wall": 44}),
        ("lights2", {"gold": 1, "rock": 1, "red_door": 1.5, "dirt": 10, "wall": 44}),
        ("maze", {"gold": 3, "yellow_key": 2, "yellow_door": 1, "parcel": 1, "depot": 1, "wall": 50}),
        ("rocks", {"rock": 25, "dirt": 22}),
        ("monsters", {"monster": 4, "gold": 4}),
    ],
)
def test_what_levels_hold(level, means):
    drawn = boards(level, 600)
    assert {name: np.mean([board[name].sum() for board in drawn]) for name in means} == pytest.approx(means, abs=0.1)


@pytest.mark.parametrize(
    ("level", "left", "won"),
    [
        ("diamonds1", {1, 2}, True),
        ("diamonds1", {4}, False),
        ("diamonds2", {1, 4}, True),
        ("diamonds2", {6}, False),
        ("diamonds3", {1, 5}, True),
        ("diamonds3", {4, 5}, False),
        ("diamonds4", {1}, False),
        ("diamonds4", set(), True),
    ],
)
def test_winning_conditions(level, left, won):
    env = PuzzleEnv(level)
    for seed in range(10_000):
        board = planes(env, env.reset(seed=seed)[0])
        if board["goal"].argmax() == board["player"].argmax() + 1 and all(board[f"gem_{i}"].any() for i in left):
            break
    for name in (name for name in board if name.startswith("gem") and int(name[-1]) not in left):
        env.delete(board[name].argmax())
    assert env.step(0)[1] == won


def test_a_maze_is_a_tree_whose_keys_lie_before_the_door():
    for board in boards("maze", width=11, height=7):
        floor, reached = board["wall"] == 0, board["player"].astype(bool)
        assert (floor[1:] & floor[:-1]).sum() + (floor[:, 1:] & floor[:, :-1]).sum() == floor.sum() - 1
        for _ in range(floor.sum()):
            near = [np.roll(reached, shift, axis) for shift in (1, -1) for axis in (0, 1)]
            reached = np.any([reached, *near], 0) & floor & (board["yellow_door"] == 0)
        assert reached[board["yellow_key"] == 1].all()
        (y, x), *_ = np.argwhere(board["goal"])
        assert floor[y - 1 : y + 2, x - 1 : x + 2].sum() == 2


@pytest.mark.parametrize("level", NAMES)
def test_single_and_vector_agree_and_keep_the_rules(level):
    kwargs, rng = {"level": level, "max_steps": 25, "failure_probability": 0.1}, np.random.default_rng(0)
    check_env(gym.make("rl_lightning/Puzzle-v0", level=level, render_mode="rgb_array").unwrapped)
    native = gym.make_vec("rl_lightning/Puzzle-v0", 5, **kwargs)
    single = gym.vector.SyncVectorEnv([lambda: PuzzleEnv(**kwargs)] * 5, autoreset_mode="SameStep")
    assert isinstance(native, PuzzleVectorEnv)
    np.testing.assert_array_equal(native.reset(seed=3)[0], single.reset(seed=3)[0])
    for time in range(80):
        if time == 40:
            state, native = native.state_dict(), PuzzleVectorEnv(5, **kwargs)
            native.load_state_dict(state)
        ours, theirs = native.step(actions := rng.integers(4, size=5)), single.step(actions)
        np.testing.assert_equal(ours[:4], theirs[:4])
        for i in np.flatnonzero(ours[2] | ours[3]):
            np.testing.assert_array_equal(ours[4]["final_obs"][i], theirs[4]["final_obs"][i])
        player, wall, goal = ours[0].swapaxes(0, 1)[:3]
        assert (player.sum((1, 2)) == 1).all()
        assert (goal.sum((1, 2)) == 1).all()
        assert not (ours[0].sum(1) > 1)[wall == 1].any()


def test_cells_of_a_board_that_is_not_square():
    env = started("#######", "#P....#", "#..$..#", "#....G#", "#######")
    env.targets = [17]
    assert env.render().endswith("; target: x 3, y 2\n")
    assert not planes(env, env.delete(17))["gold"].any()
    assert PuzzleEnv("diamonds4", width=7, height=5).observation_space.shape == (7, 5, 7)


def test_deleting_spares_player_goal_and_outer_walls():
    env = started("####", "#P##", "#G$#", "####")
    for cell in range(16):
        env.delete(cell)
    assert shown(env) == ("####", "#P.#", "#G.#", "####")


def test_a_picture_marks_the_targets():
    (env := PuzzleEnv("diamonds4", width=7, height=5, render_mode="rgb_array")).reset(seed=0)
    plain, env.targets = env.render(), [17]
    assert plain.shape == (160, 224, 3)
    assert {(y // 32, x // 32) for y, x in np.argwhere((env.render() != plain).any(-1))} == {(2, 3)}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_map_files_as_people_save_them(encoding):
    Path("my map.txt").write_bytes("; première\r\n\r\n  #P 1#  \r\n  #2\xa0G#\t; end\r\n\r\n2>1".encode(encoding))
    (env := PuzzleEnv("my map.txt", render_mode="ansi")).reset()
    assert shown(env) == ("#P.1#", "#2.G#")
    assert play(env, "DURRD") == [0, 0, 0, 0, 1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\nP.G\n.x.", "line 3, column 2: 'x' is none of"),
        ("P.G\n..", "line 2, column 3: this row has 2 cells"),
        ("P.G\n..P", "line 2, column 3: this is a second player"),
        ("\n\n P..", "line 3, column 2: the board that starts here has no goal"),
        ("PpG\n", "has no depot"),
        ("P1G\n1 > 2", "line 2, column 5: the board has no gem '2'"),
        ("P12G\n1 > 2\n2 > 1", "line 3, column 5: gem 1 would have to come before itself"),
        ("P1G\n1 >", "line 2, column 4: each side"),
        ("; nothing\n", "there is no board"),
        ("diamond4", "Did you mean diamonds4?"),
    ],
)
def test_bad_maps(text, message):
    with pytest.raises(rl.SettingError, match=re.escape(message)):
        PuzzleEnv(text)


@pytest.mark.parametrize("action", [4, -1, 0.5, [0, 1]])
def test_bad_actions(action):
    with pytest.raises(rl.SettingError, match="from 0 to 3"):
        started("P.G").step(action)
