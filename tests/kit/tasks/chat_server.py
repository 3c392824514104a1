"""An OpenAI-compatible server on loopback that plays a judge, and whose faults a test chooses."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from time import monotonic
from typing import NamedTuple


class Request(NamedTuple):
    path: str
    headers: dict
    body: dict
    at: float

    @property
    def text(self):
        return self.body["messages"][-1]["content"]

    @property
    def labels(self):
        """What the verdict lines must start with, as the end of the request says."""
        return re.findall(r"^(\S+): N$", self.text.rpartition(">\n\n")[2], re.M)

    @property
    def attempts(self):
        """The quoted attempts, each a list of (role, text). It trusts only the tags that the rubric names."""
        mark = re.search(r"tags that end in (-\w+)", self.body["messages"][0]["content"])[1]
        bodies = re.findall(rf"<(attempt[-\d]*{mark})>\n(.*?)\n</\1>", self.text, re.S)
        return [re.findall(rf"<(\w+){mark}>\n(.*?)\n</\1{mark}>", body, re.S) for _, body in bodies]


class Response(NamedTuple):
    status: int
    body: bytes = b""
    headers: dict = {}


HANG_UP = Response(0)


def saying(text, finish_reason="stop"):
    choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": finish_reason}
    return Response(200, json.dumps({"object": "chat.completion", "choices": [choice]}).encode())


def refusing(status, message):
    return Response(status, json.dumps({"error": {"message": message}}).encode())


def by_length(request):
    """Gives each attempt the length of its last message, modulo 11."""
    pairs = zip(request.labels, request.attempts, strict=True)
    return saying("I counted.\n" + "\n".join(f"{label}: {len(said[-1][1]) % 11}" for label, said in pairs))


class ChatServer:
    """`respond` is given each `Request`, and returns its `Response`. It may block."""

    def __init__(self):
        self.respond = by_length
        self.requests = []
        self.closed = threading.Event()
        chat_server = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            disable_nagle_algorithm = True

            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                request = Request(self.path, dict(self.headers), body, monotonic())
                chat_server.requests.append(request)
                response = chat_server.respond(request)
                if response is HANG_UP:
                    self.close_connection = True
                    return
                self.send_response(response.status)
                for name, value in (response.headers | {"Content-Length": len(response.body)}).items():
                    self.send_header(name, str(value))
                self.end_headers()
                self.wfile.write(response.body)

            def log_message(self, *_):
                pass

        class Server(ThreadingHTTPServer):
            request_queue_size = 128

            def handle_error(self, *_):
                """A client that gave up has closed its connection."""

        self._server = Server(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}/v1"

    def hang(self, _request):
        """A way to respond that never does."""
        self.closed.wait()
        return HANG_UP

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closed.set()
        self._server.shutdown()
        self._server.server_close()
