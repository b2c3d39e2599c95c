import pytest

from tests import tiny_multiwoz


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes a made-up corpus where the environment will look for it."""
    monkeypatch.setenv("RL_LIGHTNING_DATA", str(tmp_path))
    return lambda **options: tiny_multiwoz.write(tmp_path, **options)
