"""Several commands on one study, on a PostgreSQL server that the tests start."""

import shlex
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from optuna.trial import TrialState

import rl_lightning as rl
from rl_lightning.cli.sweep import job, owners, runner, scheduler
from rl_lightning.cli.sweep.storage import Storage, Unreachable
from tests.cli import scripted_run
from tests.cli.test_sweep import BASE, FOLDER, last, ledger, run, tiny_config  # noqa: F401
from tests.helpers import assert_same, finish, start, weights
from tools.benchmarks import postgresql


@pytest.fixture(scope="module")
def server():
    if reason := postgresql.why_absent():
        pytest.skip(reason)
    with postgresql.serving() as own:
        yield own


@pytest.fixture
def storage(server):
    return f"--storage {server.database()}"


@pytest.fixture
def scripted(monkeypatch):
    monkeypatch.setattr(job, "runner", SimpleNamespace(__name__=scripted_run.__name__, COPIES=runner.COPIES))
    monkeypatch.setattr(job, "_SECONDS_BETWEEN_TRIES", 0)
    monkeypatch.setattr(job, "BEAT_SECONDS", 0)
    monkeypatch.setattr(scheduler, "_SECONDS_BETWEEN_CLAIMS", 0.1)
    Path("faults").touch()


def wait_for(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def in_background(own):
    """Returns what waits for the end."""
    thread = threading.Thread(target=scheduler._Work(own).run, daemon=True)
    thread.start()
    return lambda: wait_for(lambda: not thread.is_alive())


def completed(own):
    return sorted(trial.user_attrs["key"] for trial in own.study.trials if trial.state == TrialState.COMPLETE)


def starts():
    return [len(path.read_text().split()) for path in sorted(FOLDER.glob("*/starts"))]


@pytest.mark.parametrize("kind", ["--grid gamma=0.1,0.2,0.3 --n_seeds 2", "--search gamma=0:1 --n_trials 6"])
def test_commands_that_start_together_on_an_empty_database_take_each_trial_once(storage, kind):
    def work(_):
        own = ledger(f"{kind} {storage}")
        return [trial.user_attrs["key"] for trial in iter(own.claim, None)]

    with ThreadPoolExecutor(3) as pool:
        keys = [key for share in pool.map(work, range(3)) for key in share]
    assert len(keys) == len(set(keys)) == 6


def survive(victim, options, monkeypatch, with_run):
    """Run a second command, and kill the first when only its trial is left. Returns that trial's folder."""
    (child,), waits = psutil.Process(victim.pid).children(), scheduler._Work._waits

    def kill_once_it_waits(work):
        if waits(work) and victim.poll() is None:
            victim.kill()
            if with_run:
                child.kill()
            finish(victim, -9)
            wait_for(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE)
            Path("slow").unlink()
        return waits(work)

    monkeypatch.setattr(scheduler._Work, "_waits", kill_once_it_waits)
    run(f"{BASE} {options}")
    cut_off, done = ledger(options).study.trials
    assert (cut_off.state, done.state) == (TrialState.FAIL, TrialState.COMPLETE)
    assert cut_off.user_attrs["point"] == done.user_attrs["point"]
    return FOLDER / done.user_attrs["key"]


def test_a_killed_commands_run_saves_and_the_survivor_finishes_it(storage, monkeypatch):
    options = f"--grid gamma=0.5 {storage} --model.env_kwargs.slow_while=slow"
    Path("slow").touch()
    victim = start("-m", "rl_lightning", *shlex.split(f"{BASE} {options}"))
    wait_for(lambda: any(FOLDER.glob("*/checkpoints/last.ckpt")) or victim.poll() is not None)
    folder = survive(victim, options, monkeypatch, with_run=False)
    log = (folder / "output.log").read_text()
    assert (log.count("Stopped at step"), log.count("Going on from step")) == (1, 1)
    run("fit --config tiny.yaml --model.gamma 0.5 --run_folder whole")
    assert_same(weights(last(folder)), weights(last("whole")))


def test_a_searchs_trial_that_was_killed_with_its_command_keeps_its_point(storage, scripted, monkeypatch):
    options = f"--search gamma=0:1 --n_trials 1 {storage}"
    Path("slow").touch()
    code = "import sys; from rl_lightning.cli import main; from rl_lightning.cli.sweep import runner\n"
    code += f"runner.__name__ = {scripted_run.__name__!r}; main(sys.argv[1:])"
    victim = start("-c", code, *shlex.split(f"{BASE} {options}"))
    wait_for(lambda: starts() or victim.poll() is not None)
    survive(victim, options, monkeypatch, with_run=True)
    assert starts() == [2]


@pytest.mark.parametrize(("kind", "long"), [("--grid gamma=0.1,0.2", True), ("--search gamma=0:1 --n_trials 2", False)])
def test_a_sweep_outlasts_a_lost_database(server, storage, scripted, kind, long, monkeypatch):
    monkeypatch.setattr(scheduler, "_SECONDS_WITHOUT_STORAGE", 0 if long else 600)
    Path("slow").touch()
    join = in_background(own := ledger(f"{kind} {storage} --jobs 1"))
    wait_for(starts)
    server.stop()
    try:
        wait_for(lambda: any(FOLDER.glob("*/stopped")) if long else own.storage.lost_seconds)
        Path("slow").unlink()
    finally:
        server.start()
    join()
    assert (completed(own), starts()) == (sorted(own.runs) or ["trial_0", "trial_1"], [1 + long, 1])


def test_a_claim_that_the_connection_cut_is_made_again(server, storage, monkeypatch):
    own = ledger(f"--search gamma=0:1 --n_trials 1 {storage}")
    with monkeypatch.context() as patch:
        patch.setattr(own, "_suggest", lambda *_: server.stop() or {})
        with pytest.raises(Unreachable):
            own.claim()
    server.start()
    assert own.claim().user_attrs["key"] == "trial_0"


def test_silence_is_measured_on_the_databases_clock(storage, monkeypatch):
    own, other, clock = ledger(storage), ledger(storage), time.time
    with monkeypatch.context() as patch:
        patch.setattr(socket, "gethostname", lambda: "another")
        patch.setattr(time, "time", lambda: clock() - 3600)
        trial = other.claim()
    monkeypatch.setattr(time, "time", lambda: clock() + 3600)
    assert own.claim() is None
    monkeypatch.setattr(owners, "SILENCE_SECONDS", 0)
    assert own.claim().user_attrs["key"] == "seed=0"
    assert not other.close(trial, TrialState.COMPLETE, 1.0)
    assert completed(own) == []


def test_a_container_with_this_machines_name_is_not_taken_for_dead():
    own = ledger("")
    owner = {"host": socket.gethostname(), "system": "another", "sweep": None, "run": None}
    (trial := own.claim()).set_user_attr("owner", owner | {"beat": time.time()})
    assert own.claim() is None
    trial.set_user_attr("owner", owner | {"beat": time.time() - 100})
    assert own.claim().user_attrs["key"] == "seed=0"


def test_a_command_whose_trial_was_taken_over_stops_its_run(scripted, capsys):
    Path("slow").touch()
    join = in_background(own := ledger("--jobs 1"))
    wait_for(starts)
    ledger("").study.tell(0, state=TrialState.FAIL)
    wait_for((FOLDER / "seed=0/stopped").exists)
    Path("slow").unlink()
    join()
    assert completed(own) == ["seed=0"]
    assert "taken over by another command" in capsys.readouterr().out


def test_no_waiting_leaves_other_commands_trials_to_them(capsys):
    ledger("").claim()
    run(f"{BASE} --no_waiting")
    assert "Trials: 1 running elsewhere." in capsys.readouterr().out


@pytest.mark.parametrize(("faults", "state"), [("held held killed", "COMPLETE"), ("killed killed", "FAIL")])
def test_a_held_folder_is_waited_for_and_a_killed_run_gets_one_more_try(scripted, faults, state):
    Path("faults").write_text(faults)
    in_background(own := ledger("--search gamma=0:1 --n_trials 1"))()
    assert [trial.state.name for trial in own.study.trials] == [state]
    assert starts() == [len(faults.split()) + (state == "COMPLETE")]


@pytest.mark.parametrize("url", ["me:s3cret@{}/absent", "me:s3%40cret@{}/absent", "me@{}/absent?password=s3cret"])
def test_a_refusal_shows_no_password(server, url):
    with pytest.raises(rl.SettingError, match='database "absent" does not exist') as refusal:
        Storage(f"postgresql://{url.format(f'127.0.0.1:{server.port}')}")
    assert "cret" not in str(refusal.value)


def test_a_missing_driver_gets_a_hint(monkeypatch):
    for name in ("psycopg", "psycopg2"):
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(rl.SettingError, match=r"me:\*\*\*@127.*\[postgresql\]"):
        Storage("postgresql://me:s3@cret@127.0.0.1/sweeps")
