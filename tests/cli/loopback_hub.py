"""A stand-in for the Hub on 127.0.0.1, which serves one folder as branch v1 of one kernel repository."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

COMMIT = "1" * 40


@contextlib.contextmanager
def serve(repo, folder):
    """Yields the endpoint."""
    files = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if "__pycache__" not in path.parts}

    def etag(path):
        return hashlib.sha1(path.read_bytes()).hexdigest()

    def entry(name, path):
        if path.is_dir():
            return {"type": "directory", "path": name, "oid": COMMIT}
        return {"type": "file", "path": name, "oid": etag(path), "size": path.stat().st_size}

    def api(route, recursive):
        if route == "refs":
            return {
                "branches": [{"name": "v1", "ref": "refs/heads/v1", "targetCommit": COMMIT}],
                "converts": [],
                "tags": [],
            }
        if route.startswith("revision/"):
            return {"id": repo, "sha": COMMIT, "siblings": [{"rfilename": n} for n, p in files.items() if p.is_file()]}
        if route.startswith("tree/"):
            below = folder / "/".join(route.split("/")[2:])
            return [entry(n, p) for n, p in files.items() if (below in p.parents if recursive else below == p.parent)]
        return None

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            url = urlsplit(self.path)
            path, recursive = unquote(url.path), parse_qs(url.query).get("recursive", [""])[0].lower() == "true"
            status, body, headers = 404, b"", {"X-Error-Code": "EntryNotFound"}
            if (answer := api(path.removeprefix(f"/api/kernels/{repo}/"), recursive)) is not None:
                status, body, headers = 200, json.dumps(answer).encode(), {"Content-Type": "application/json"}
            elif file := files.get(path.removeprefix(f"/kernels/{repo}/resolve/").partition("/")[2]):
                status, body, headers = 200, file.read_bytes(), {"ETag": f'"{etag(file)}"'}
            self.send_response(status)
            for name, value in {**headers, "X-Repo-Commit": COMMIT, "Content-Length": len(body)}.items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
