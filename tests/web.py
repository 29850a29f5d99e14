"""A web server on loopback that serves a folder, and can misbehave."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        server, path = self.server, unquote(urlsplit(self.path).path)
        if path.startswith("/moved/"):
            return self.answer(302, b"", {"Location": path.removeprefix("/moved")})
        if server.status:
            return self.answer(server.status, b"{}", {})
        if path.startswith("/api/models/"):
            return self.answer(200, json.dumps(self.as_hub(path)).encode(), {})
        file = server.folder / re.sub("^/org/repo/resolve/[^/]*", "", path).lstrip("/")
        file = (
            server.folder / urlsplit(self.path).query.partition("=")[2] if path == "/get" else file
        )
        if not file.is_file():
            return self.answer(404, b"Not found", {})
        data = file.read_bytes()
        headers = {
            "ETag": server.etag or f'"{hashlib.sha256(data).hexdigest()}"',
            "X-Repo-Commit": server.commit,
        }
        headers = headers if server.stamps else {}
        asked = server.ranges and re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if not asked:
            return self.answer(200, data, headers)
        start, end = int(asked[1]), min(int(asked[2] or len(data)), len(data) - 1)
        headers["Content-Range"] = f"bytes {start}-{end}/{len(data)}"
        return self.answer(206, data[start : end + 1], headers)

    def as_hub(self, path):
        """Just enough of Hugging Face's API."""
        server, files = self.server, (f for f in self.server.folder.rglob("*") if f.is_file())
        siblings = [{"rfilename": str(file.relative_to(server.folder))} for file in files]
        commit = path.rpartition("/")[2] if re.search("/[0-9a-f]{40}$", path) else server.commit
        return {"id": "org/repo", "sha": commit, "siblings": siblings}

    def answer(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            body = body[: self.server.cut_after]
            self.server.sent += len(body)
            with suppress(ConnectionError):
                self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def serving(folder):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder, server.ranges, server.cut_after, server.sent = folder, True, None, 0
        server.stamps, server.status, server.etag, server.commit = True, None, None, "a" * 40
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
