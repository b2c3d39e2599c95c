"""A PostgreSQL server of one's own, in a temporary folder and on a free loopback port."""

import os
import shutil
import socket
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path


def _programs() -> Path | None:
    found = [shutil.which("pg_ctl"), *sorted(Path("/usr/lib/postgresql").glob("*/bin/pg_ctl"), reverse=True)]
    return next((Path(each).resolve().parent for each in found if each), None)


def why_absent() -> str | None:
    if not _programs():
        return "PostgreSQL's pg_ctl is neither on the PATH nor in /usr/lib/postgresql"
    return None if find_spec("psycopg") else "psycopg, of the extra postgresql, is not installed"


class Server:
    def __init__(self, folder: Path) -> None:
        self.folder, self._databases = folder, 0
        self._user = "nobody" if os.geteuid() == 0 else None  # it refuses to run as root
        if self._user:
            shutil.chown(folder, self._user)
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self._run("initdb", "--pgdata=data", "--username=me", "--auth=trust", "--encoding=UTF8", "--no-locale", "-N")

    def _run(self, program: str, *options: str, check: bool = True) -> None:
        command = [_programs() / program, *options]
        done = subprocess.run(command, cwd=self.folder, user=self._user, capture_output=True, text=True)
        if check and done.returncode:
            raise RuntimeError(f"{program} failed: {done.stdout}{done.stderr}")

    def start(self) -> None:
        options = f"-h 127.0.0.1 -p {self.port} -k '' -F"
        self._run("pg_ctl", "start", "--pgdata=data", "--log=log", f"--options={options}")

    def stop(self) -> None:
        self._run("pg_ctl", "stop", "--pgdata=data", "--mode=fast", check=False)

    def database(self) -> str:
        """The URL of a new, empty one."""
        self._databases += 1
        self._run("createdb", "--host=127.0.0.1", f"--port={self.port}", "--username=me", f"d{self._databases}")
        return f"postgresql://me@127.0.0.1:{self.port}/d{self._databases}"


@contextmanager
def serving() -> Iterator[Server]:
    with tempfile.TemporaryDirectory() as folder:
        server = Server(Path(folder))
        try:
            server.start()
            yield server
        finally:
            server.stop()
