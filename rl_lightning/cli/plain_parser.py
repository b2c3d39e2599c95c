"""The parser of commands that need no Trainer."""

import argparse
from typing import NoReturn

from rl_lightning.errors import SettingError


class PlainParser(argparse.ArgumentParser):
    """Reports a mistake as the other commands do."""

    def error(self, message: str) -> NoReturn:
        raise SettingError(f"{message}. `{self.prog} --help` shows the options.")
