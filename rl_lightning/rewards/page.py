"""The page on which a person compares clips, and its server, which answers only this machine's own page."""

import hmac
import io
import json
import secrets
import threading
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.resources import files
from typing import Any, NamedTuple

from rl_lightning.core.output.video import Film
from rl_lightning.errors import SettingError
from rl_lightning.files import reason
from rl_lightning.rewards.answers import LABELS, Answer, AnswerFile
from rl_lightning.state import State

_LONGEST_POST = 1024
_FILES = {"": ("page.html", "text/html; charset=utf-8"), "page.js": ("page.js", "text/javascript")}
_POLICY = (
    "default-src 'none'; script-src 'self'; img-src 'self'; connect-src 'self'; style-src 'unsafe-inline'; "
    "frame-ancestors 'none'"
)


class Question(NamedTuple):
    blank: Answer
    left: Film
    right: Film
    captions: tuple[str, str]


class Page:
    """Serves questions from a thread of its own, and writes each answer to the file before it confirms it."""

    def __init__(self, file: AnswerFile, budget: int, port: int) -> None:
        self._file, self._budget, self._lock = file, budget, threading.Lock()
        self._open: list[Question] = []  # the first is on show
        self._answered: list[Question] = []
        self.token = secrets.token_urlsafe(16)
        try:
            self._server = _Server(("127.0.0.1", port), _Handler)
        except (OSError, OverflowError) as error:
            raise SettingError(
                f"Cannot serve the page on port {port}: {reason(error)}. Port 0 takes a free one."
            ) from None
        self._server.page = self
        self.url = f"http://127.0.0.1:{self._server.server_port}/{self.token}/"
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()

    @property
    def waiting(self) -> int:
        """The questions that are open."""
        return min(len(self._open), max(self._budget - len(self._file.answers), 0))

    def offer(self, questions: list[Question]) -> None:
        """Replace the open questions by fresher ones, except for that on show."""
        with self._lock:
            self._open = [*self._open[:1], *questions]

    def state(self) -> State:
        with self._lock:
            name = self._open[0].blank.id if self.waiting else None
            counts = {"answered": len(self._file.answers), "budget": self._budget}
            return {
                "question": name,
                "captions": self._open[0].captions if name else ("", ""),
                "can_undo": bool(self._answered),
                **counts,
            }

    def answer(self, name: Any, word: Any) -> bool:
        """Whether it was taken. That of another tab, or a key that repeats, may come too late."""
        with self._lock:
            if word == "undo" and self._answered:
                self._file.undo(self._answered[-1].blank.id)
                self._open.insert(0, self._answered.pop())
            elif word in tuple(LABELS) and self.waiting and self._open[0].blank.id == name:
                self._file.add(self._open[0].blank._replace(answer=word))
                self._answered.append(self._open.pop(0))
            else:
                return False
            return True

    def clip(self, path: str) -> bytes | None:
        with self._lock:
            films = {
                f"{each.blank.id}/{side}.gif": getattr(each, side) for each in self._open for side in ("left", "right")
            }
        if path not in films:
            return None
        films[path].write_gif(gif := io.BytesIO())
        return gif.getvalue()


class _Server(ThreadingHTTPServer):
    page: Page

    def handle_error(self, request: Any, client_address: Any) -> None:
        """A browser hangs up on a clip that it no longer needs."""


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = 10

    def log_message(self, format: str, *args: Any) -> None:
        """The terminal belongs to the run."""

    def _send(self, status: HTTPStatus, body: bytes = b"", kind: str = "text/plain; charset=utf-8") -> None:
        self.send_response(status)
        headers = {"Content-Type": kind, "Content-Length": str(len(body)), "Content-Security-Policy": _POLICY}
        headers |= {"Cache-Control": "no-store", "Referrer-Policy": "same-origin", "X-Content-Type-Options": "nosniff"}
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def _own_path(self) -> str | None:
        """What follows the token. Another site does not know that, and cannot hide its name in Host or Origin."""
        host, (_, token, path) = self.headers.get("Host", ""), [*self.path.split("/", 2), "", ""][:3]
        local = host.partition(":")[0] in ("127.0.0.1", "localhost")  # on any port, since a tunnel may change that
        same_site = self.headers.get("Origin", f"http://{host}") == f"http://{host}"
        if local and same_site and hmac.compare_digest(token.encode(), self.server.page.token.encode()):
            return path
        self._send(HTTPStatus.FORBIDDEN, b"Open the whole address that the run printed.")
        return None

    def do_GET(self) -> None:
        if (path := self._own_path()) is None:
            return
        if not path and not self.path.endswith("/"):
            self.send_response(HTTPStatus.FOUND)
            self.send_header("Location", f"/{self.server.page.token}/")
            self.end_headers()
        elif path in _FILES:
            self._send(HTTPStatus.OK, files(__package__).joinpath(_FILES[path][0]).read_bytes(), _FILES[path][1])
        elif path == "state":
            self._send_state(HTTPStatus.OK)
        elif gif := self.server.page.clip(path):
            self._send(HTTPStatus.OK, gif, "image/gif")
        else:
            self._send(HTTPStatus.NOT_FOUND)

    def do_POST(self) -> None:
        if (path := self._own_path()) is None:
            return
        try:
            size = int(self.headers.get("Content-Length", ""))
            if (
                path != "answer"
                or self.headers.get_content_type() != "application/json"
                or not 0 < size <= _LONGEST_POST
            ):
                raise ValueError
            posted = json.loads(self.rfile.read(size))
            name, word = posted.get("question"), posted["answer"]
        except (ValueError, KeyError, AttributeError, RecursionError):
            self._send(HTTPStatus.BAD_REQUEST)
            return
        try:
            self._send_state(HTTPStatus.OK if self.server.page.answer(name, word) else HTTPStatus.CONFLICT)
        except SettingError as error:
            self._send(HTTPStatus.INSUFFICIENT_STORAGE, str(error).encode())

    def _send_state(self, status: HTTPStatus) -> None:
        self._send(status, json.dumps(self.server.page.state()).encode(), "application/json")
