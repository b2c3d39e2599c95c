"""The shape of the source. Its layers are checked by import-linter, in `.ci/run`."""

from importlib import import_module

import lightning as L
import pytest

import rl_lightning as rl
from rl_lightning import compat
from rl_lightning.cli.parser import algorithms


@pytest.mark.parametrize("cls", algorithms(), ids=lambda cls: cls.__name__)
def test_at_most_three_bases_stand_between_lightning_and_an_algorithm(cls):
    between = cls.__mro__[1 : cls.__mro__.index(L.LightningModule)]
    assert len([base for base in between if base not in algorithms()]) <= 3


@pytest.mark.parametrize("name", compat.MOVED)
def test_a_moved_module_has_the_contents_of_its_successors(name):
    old = import_module(f"rl_lightning.{name}")
    homes = [import_module(f"rl_lightning.{home}") for home in compat.MOVED[name]]
    assert {key for home in homes for key in vars(home) if not key.startswith("_")} <= vars(old).keys()


def test_earlier_names_are_the_present_objects():
    from rl_lightning.core.loading import load
    from rl_lightning.core.recording import Recorder
    from rl_lightning.core.video.films import film

    assert (load, film, Recorder.__name__) == (rl.load, rl.record_video, "EpisodeRestorer")
