"""The page on which a person answers, beside a run that goes on in a thread, and in a real browser."""

import http.client
import http.server
import json
import os
import shutil
import threading
import time
from contextlib import closing, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import pytest
from lightning.pytorch.callbacks import LambdaCallback
from PIL import Image, ImageSequence

import rl_lightning as rl
from rl_lightning.rewards.answers import AnswerFile
from tests import toys
from tests.helpers import fit

JSON = {"Content-Type": "application/json"}


class Shown(toys.Guess):
    """Its picture is green after a right answer and red after a wrong one, with a stripe that moves at each step."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 5}
    reward = time = 0

    def step(self, action):
        result = super().step(action)
        self.reward, self.time = result[1], self.time + 1
        return result

    def render(self):
        picture = np.full((32, 32, 3), [0, 255, 0] if self.reward > 0 else [255, 0, 0], np.uint8)
        picture[1 + self.time % 30] = 255
        return picture


def until(condition):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


@contextmanager
def running(**asking):
    """An agent that trains, and its page once that has a question."""
    reward = rl.Preferences(**{"n_queries": 6, "query_timesteps": 64, "segment_length": 3, "n_epochs": 1} | asking)
    agent = rl.DQN(Shown, reward=reward, n_envs=2, total_timesteps=10**9, eval_episodes=0, compile=False, net_arch=[4])
    stop = threading.Event()

    def pause(trainer, *_):
        trainer.should_stop = stop.wait(0.05)

    thread = threading.Thread(
        target=fit, args=[agent], kwargs={"callbacks": [LambdaCallback(on_train_batch_end=pause)]}
    )
    thread.start()
    try:
        until(lambda: agent.reward.asking.page and agent.reward.asking.page.waiting)
        yield agent, agent.reward.asking.page
    finally:
        stop.set()
        thread.join()


def send(page, path, body=None, headers=JSON, whole=False):
    url = urlsplit(page.url)
    with closing(http.client.HTTPConnection(url.hostname, url.port)) as connection:
        connection.request(
            "POST" if body else "GET", path if whole else url.path + path, body and json.dumps(body), headers
        )
        return (response := connection.getresponse()).status, response.read()


def on_disk(agent):
    (file := AnswerFile()).read(Path("preferences.jsonl").absolute(), agent.policy)
    return [each.answer for each in file.answers.values()]


def test_the_clips_show_the_very_steps_that_the_answer_is_about():
    with running() as (agent, page):
        name, greens = page.state()["question"], {}
        for side in ("left", "right"):
            Path("clip.gif").write_bytes(send(page, f"{name}/{side}.gif")[1])
            greens[side] = [
                each.convert("RGB").getpixel((0, 0))[1] > 128 for each in ImageSequence.Iterator(Image.open("clip.gif"))
            ]
        assert send(page, "answer", {"question": name, "answer": "left"})[0] == 200
        assert send(page, "answer", {"question": name, "answer": "right"})[0] == 409
        (answer,) = until(lambda: agent.reward.answers)
    for side, segment in (("left", answer.left), ("right", answer.right)):
        assert greens[side] == ((segment["observation"][:, 0] > 0) == segment["action"]).tolist()
    with pytest.raises(ConnectionError):
        send(page, "state")


def test_only_the_page_itself_can_answer():
    with running() as (agent, page):
        body = {"question": page.state()["question"], "answer": "left"}
        assert urlsplit(page.url).hostname == page._server.server_address[0] == "127.0.0.1"
        assert send(page, "/answer", body, whole=True)[0] == send(page, "/x/state", whole=True)[0] == 403
        for header in ({"Origin": "http://other.example"}, {"Origin": "null"}, {"Host": "other.example"}):
            assert send(page, "answer", body, JSON | header)[0] == 403
        assert send(page, "answer", body, {"Content-Type": "text/plain"})[0] == 400
        assert send(page, "answer", body | {"answer": "x" * 2000})[0] == send(page, "answer", [1])[0] == 400
        assert send(page, "answer", body | {"answer": ["left"]})[0] == 409
        assert on_disk(agent) == []


def test_with_wait_training_keeps_pace_with_the_person():
    with running(wait=True, n_queries=1) as (agent, page):
        steps = agent.num_timesteps
        time.sleep(0.3)
        try:
            assert agent.num_timesteps == steps
        finally:
            page.answer(page.state()["question"], "tie")
        until(lambda: agent.num_timesteps > steps)


def test_a_person_needs_an_environment_that_can_be_filmed():
    with pytest.raises(rl.SettingError, match="cannot be filmed"):
        fit(rl.DQN("toys/Guess-v0", reward=rl.Preferences()))


@pytest.fixture
def browser():
    webdriver = pytest.importorskip("selenium.webdriver")
    program, driver = shutil.which("chromium") or shutil.which("google-chrome"), shutil.which("chromedriver")
    if not (program and driver):
        pytest.skip("needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    quiet = ("gpu", "quic", "background-networking", "component-update", "sync", "dev-shm-usage")
    for flag in (
        "--headless",
        "--no-first-run",
        *["--no-sandbox"] * (os.geteuid() == 0),
        *(f"--disable-{x}" for x in quiet),
    ):
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as opened:
        yield opened


def test_a_person_answers_with_the_keys_while_training_goes_on(browser):
    from selenium.webdriver import Keys

    def press(key, count):
        until(lambda: browser.find_element("id", "left").is_enabled())
        browser.find_element("tag name", "body").send_keys(key)
        until(lambda: browser.find_element("id", "count").text == f"{count} of 6 answered")

    with running() as (agent, page):
        browser.get(page.url)
        until(lambda: browser.find_element("id", "left").is_enabled())
        left, right = (browser.find_element("id", f"{side}-clip") for side in ("left", "right"))
        assert left.rect["y"] == right.rect["y"]
        assert left.rect["x"] + left.rect["width"] <= right.rect["x"]
        steps, first = agent.num_timesteps, left.get_attribute("src")
        until(lambda: agent.num_timesteps > steps + 200)
        press(Keys.ARROW_RIGHT, 1)
        press("u", 0)
        assert left.get_attribute("src") == first
        for count, key in enumerate([Keys.ARROW_LEFT, Keys.ARROW_RIGHT, "T", "s"], 1):
            press(key, count)
        assert on_disk(agent) == ["left", "right", "tie", "skip"]
        until(lambda: len(agent.reward.answers) == 4)
        assert any(each.abs().sum() > 0 for each in agent.reward_model.members[0].last_layers()[0].parameters())
    until(lambda: "has ended" in browser.find_element("id", "status").text)


def test_another_site_cannot_answer_even_if_it_knows_the_address(browser):
    class Site(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *args):
            pass

    script = """const [url, body, done] = arguments;
        const tries = [{mode: "no-cors"}, {headers: {"Content-Type": "application/json"}}];
        Promise.allSettled(tries.map((how) => fetch(url, {method: "POST", body, ...how})))
            .then((x) => done(x[0].status));"""
    with running() as (agent, page), http.server.ThreadingHTTPServer(("127.0.0.1", 0), Site) as site:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        browser.get(f"http://127.0.0.1:{site.server_port}/")
        body = json.dumps({"question": page.state()["question"], "answer": "left"})
        assert browser.execute_async_script(script, page.url + "answer", body) == "fulfilled"  # it did reach the server
        site.shutdown()
        assert on_disk(agent) == []
