"""Runs with agents. `CLIENT` is a client for the endpoint that starts faster than OpenAI's."""

import json
import queue
import textwrap
import threading
from contextlib import chdir, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil

from kit.nodes import wait_for
from kit.tasks.episodes import staged

CLIENT = """
import asyncio, http.client, json, os, sys, threading
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import Request, urlopen

def user(text):
    return {"role": "user", "content": text}

def send(base_url, api_key, messages):
    connection = http.client.HTTPConnection(urlsplit(base_url).netloc)
    headers = {"Authorization": f"Bearer {api_key}", "Content-Type": "application/json"}
    body = json.dumps({"model": "m", "messages": messages})
    connection.request("POST", "/v1/chat/completions", body, headers)
    return connection

def ask(base_url, api_key, messages):
    return json.load(send(base_url, api_key, messages).getresponse())["choices"][0]["message"]["content"]
"""


@contextmanager
def agent_stage(folder, code, *, row=None, tasks=None, **tables):
    """A stage whose agent is `code`, in agent.py after `CLIENT`. `MARKS` names a folder to write in."""
    marks = folder / "marks"
    marks.mkdir(exist_ok=True)
    (folder / "agent.py").write_text(f"{CLIENT}\nMARKS = {str(marks)!r}\n{textwrap.dedent(code)}")
    (folder / "tasks.jsonl").write_text(json.dumps({"prompt": "2 + 2?", "answer": "4"} | (row or {})))
    tasks = {"source": "tasks.jsonl", "agent": "agent.py:agent"} | (tasks or {})
    with chdir(folder), staged(tasks=tasks, **tables) as stage:
        yield stage


class RecordingServer(ThreadingHTTPServer):
    """Answers every request with an empty page, and notes its path."""

    def __init__(self):
        paths = self.paths = queue.Queue()

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                paths.put(self.path)
                self.send_response(200)
                self.end_headers()

            do_POST = do_CONNECT = do_GET

            def log_message(self, *_):
                pass

        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"

    def next_path(self):
        return self.paths.get(timeout=60)


@contextmanager
def recording_server():
    with RecordingServer() as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def wait_for_exit(pid):
    """Wait until a process has ended, whether or not its parent has collected it."""
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        wait_for(lambda: process.status() == psutil.STATUS_ZOMBIE, f"{process} to end", 30)
