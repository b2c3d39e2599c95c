"""The database that holds a sweep's study: opening it, its clock, and doing without it for a while."""

import math
import random
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import unquote

import optuna
import sqlalchemy
from optuna.exceptions import StorageInternalError
from sqlalchemy.exc import SQLAlchemyError

from rl_lightning.errors import SettingError, TrainingError, install_hint

_LOCK = int.from_bytes(b"rl-sweep")  # PostgreSQL names its advisory locks by numbers
# Without these, libpq waits for a quarter of an hour or more on a connection that the network has dropped.
_LIBPQ = {"connect_timeout": 20, "keepalives_idle": 30, "keepalives_interval": 10, "tcp_user_timeout": 60_000}
_PASSWORDS = r"(?i)([?&;]\w*(?:password|passwd|pwd)=)([^&;]+)", r"^((?:[^:/]*://|(?!.*://))[^:/]*:)(.+)(?=@)"


class Unreachable(TrainingError):
    """The database did not answer. What was asked of it may or may not have happened."""


def url_of(file: Path) -> str:
    return sqlalchemy.URL.create("sqlite", database=file.as_posix()).render_as_string()


def _engine_arguments(url: str) -> tuple[str, dict]:
    address = sqlalchemy.make_url(url)
    if address.get_backend_name() == "sqlite":
        return url, {"connect_args": {"timeout": 60}}
    if address.drivername in ("postgresql", "postgres"):  # SQLAlchemy's own choice depends on its version
        driver = "psycopg2" if find_spec("psycopg2") and not find_spec("psycopg") else "psycopg"
        address = address.set(drivername=f"postgresql+{driver}")
    unset = {name: value for name, value in _LIBPQ.items() if name not in address.query}
    options = {"pool_pre_ping": True, "connect_args": unset if "psycopg" in address.drivername else {}}
    return address.render_as_string(hide_password=False), options


class Storage:
    """Optuna's storage at a URL. `lost_seconds` is how long it has not answered."""

    def __init__(self, url: str) -> None:
        self._url, self._lost_at, self._back_at = url, math.inf, -math.inf
        self._depth = 0
        try:
            address, options = _engine_arguments(url)
            self._engine = sqlalchemy.create_engine(address, **options)
            with self.alone():
                self.rdb = self._open(address, options)
        except Exception as error:
            hint = "It is a URL such as sqlite:///sweeps.db or postgresql://user@host/sweeps."
            if isinstance(error, ImportError):
                extra = "psycopg2" not in str(error) and "psycopg" in str(error)
                hint = install_hint("postgresql") if extra else "Install the database's driver."
            raise SettingError(f"Cannot open the storage {self._describe(error)}. {hint}") from None

    def _open(self, address: str, options: dict, attempts: int = 5) -> optuna.storages.RDBStorage:
        try:
            return optuna.storages.RDBStorage(address, dict(options))
        except Exception:
            if attempts == 1:
                raise
        time.sleep(random.SystemRandom().uniform(0.1, 0.5))  # commands that start together may both create the tables
        return self._open(address, options, attempts - 1)

    def _describe(self, error: BaseException) -> str:
        """The URL and the driver's words, without a password. One with a bare @ or / reaches the driver in pieces."""
        url, reason = self._url, str(error.__cause__ or error).partition("\n")[0].rstrip(".")
        for pattern in _PASSWORDS:
            for _, password in re.findall(pattern, url):
                pieces = {password, unquote(password), *re.split("[@/:?]", password)} - {""}
                for piece in sorted(pieces, key=len, reverse=True):
                    reason = reason.replace(piece, "***")
            url = re.sub(pattern, r"\1***", url)
        return f"{url}: {reason:.200}"

    @contextmanager
    def alone(self) -> Iterator[None]:
        """On PostgreSQL, one command at a time is inside."""
        with self._engine.begin() as connection:
            if connection.dialect.name == "postgresql":
                connection.execute(sqlalchemy.select(sqlalchemy.func.pg_advisory_xact_lock(_LOCK)))
            yield

    def now(self) -> float:
        """The database's time, which is the same for all machines whatever their clocks say."""
        with self._engine.connect() as connection:
            now = connection.execute(sqlalchemy.select(sqlalchemy.func.now())).scalar_one()
        return now.replace(tzinfo=now.tzinfo or UTC).timestamp()

    @contextmanager
    def reaching(self) -> Iterator[None]:
        """Raises `Unreachable` for whatever the database fails at. It is back once a whole task has succeeded."""
        self._depth += 1
        try:
            yield
        except (SQLAlchemyError, StorageInternalError) as error:
            self._lost_at = min(self._lost_at, time.monotonic())
            raise Unreachable(f"Lost the storage {self._describe(error)}.") from None
        finally:
            self._depth -= 1
        if self._lost_at < math.inf and not self._depth:
            self._lost_at, self._back_at = math.inf, time.monotonic()

    @property
    def lost_seconds(self) -> float:
        return max(time.monotonic() - self._lost_at, 0)

    @property
    def steady_seconds(self) -> float:
        """How long it has answered since it was last lost."""
        return 0 if self._lost_at < math.inf else time.monotonic() - self._back_at

    def close(self) -> None:
        self.rdb.engine.dispose()
        self._engine.dispose()
