"""A stand-in for the Hugging Face Hub on loopback: repositories, access, commits, and uploads by Git LFS."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

WRITE_TOKEN = "hf_made_up_for_writing"
READ_TOKEN = "hf_made_up_for_reading"
USER = "tester"


@dataclass
class Repo:
    private: bool
    files: dict[str, bytes] = field(default_factory=lambda: {".gitattributes": b""})
    commits: int = 0

    @property
    def head(self):
        return f"{self.commits:040x}"

    def save(self, folder):
        for name, data in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)
        return folder


class Hub:
    def __init__(self):
        self.url = ""
        self.repos: dict[str, Repo] = {}
        self.objects: dict[str, bytes] = {}
        self.before_commit = lambda: None

    def answer(self, path, token, body):
        """Return the status and the JSON of the reply."""
        if found := re.fullmatch(r"/objects/(\w+)", path):  # Like a signed URL, it takes no token.
            assert hashlib.sha256(body).hexdigest() == found[1]
            self.objects[found[1]] = body
            return 200, {}
        if token not in (WRITE_TOKEN, READ_TOKEN):
            return 401, {"error": f"Invalid credentials: {token}"}
        if path == "/api/validate-yaml":
            return 200, {}
        if path == "/api/repos/create":
            return self._create(token, json.loads(body))
        found = re.fullmatch(r"(?:/api/models)?/([\w-]+/[\w-]+)(.*)", path)
        if not found or found[1] not in self.repos:
            return 404, {"error": "Repository not found"}
        name, action = found.groups()
        repo = self.repos[name]
        if not action:
            siblings = [{"rfilename": file} for file in repo.files]
            return 200, {"id": name, "private": repo.private, "sha": repo.head, "siblings": siblings}
        if token != WRITE_TOKEN or not name.startswith(f"{USER}/"):
            return 403, {"error": f"{token} may not write here"}
        return self._write(repo, action, body)

    def _create(self, token, request):
        name = f"{request['organization'] or USER}/{request['name']}"
        if token != WRITE_TOKEN or not name.startswith(f"{USER}/"):
            return 403, {"error": "You may not create a model there"}
        status = 409 if name in self.repos else 200
        self.repos.setdefault(name, Repo(request.get("private") or request.get("visibility") == "private"))
        return status, {"url": f"{self.url}/{name}"}

    def _write(self, repo, action, body):
        if action == "/auth-check/write":
            return 200, {}
        if action == "/preupload/main":
            names = [file["path"] for file in json.loads(body)["files"]]
            modes = {name: "lfs" if name.endswith(".safetensors") else "regular" for name in names}
            files = [{"path": name, "uploadMode": modes[name], "shouldIgnore": False} for name in names]
            return 200, {"files": files}
        if action == ".git/info/lfs/objects/batch":
            objects = json.loads(body)["objects"]
            for item in objects:
                item["actions"] = {"upload": {"href": f"{self.url}/objects/{item['oid']}"}}
            return 200, {"transfer": "basic", "objects": objects}
        assert action == "/commit/main", action
        self.before_commit()
        header, *operations = map(json.loads, body.splitlines())
        if header["value"].get("parentCommit", repo.head) != repo.head:
            return 412, {"error": "A commit has happened since"}
        for operation in operations:
            kind, value = operation["key"], operation["value"]
            if kind == "deletedFile":
                del repo.files[value["path"]]
            elif kind == "lfsFile":
                repo.files[value["path"]] = self.objects[value["oid"]]
            else:
                repo.files[value["path"]] = base64.b64decode(value["content"])
        repo.commits += 1
        return 200, {"commitUrl": f"{self.url}/{USER}/any/commit/{repo.head}", "commitOid": repo.head}


@contextmanager
def running_hub():
    hub = Hub()

    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            token = self.headers.get("Authorization", "").removeprefix("Bearer ")
            status, reply = hub.answer(self.path.partition("?")[0], token, body)
            data = json.dumps(reply).encode()
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)

        do_GET = do_POST = do_PUT = respond

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        hub.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            server.shutdown()
