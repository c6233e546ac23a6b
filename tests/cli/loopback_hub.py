"""A stand-in for the Hub on 127.0.0.1 with one kernel repository, which clients create, commit to and download from."""

import base64
import contextlib
import hashlib
import json
import os
import re
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import PurePosixPath
from urllib.parse import unquote, urlsplit

REPO = "example/skinny-kernels"
TOKEN = "made-up-token"


class RefusalError(Exception):
    """With a status, and the Hub's code or message."""


def is_binary(data):
    return b"\0" in data[:512]


def blob_id(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


def etag(data):
    return hashlib.sha256(data).hexdigest() if is_binary(data) else blob_id(data)


class Hub:
    def __init__(self, endpoint):
        self.endpoint = endpoint
        self.creation = None  # the request that made the repository
        self.branches, self.commits, self.large_files = {}, {}, {}
        self.requests = []
        self.trusted = False  # whether the owner is a trusted publisher of kernels
        self.before_commit = lambda: None

    def environment(self, home):
        """For a client's process: no real token, and no way to another host, since this server is its proxy too."""
        kept = {k: v for k, v in os.environ.items() if not re.match(r"HF_|HUGGING|.*KERNELS|.*_PROXY", k.upper())}
        return kept | {
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
            "HF_ENDPOINT": self.endpoint,
            "HF_HOME": str(home),
            "HF_TOKEN": TOKEN,
            "HF_HUB_DISABLE_XET": "1",  # binaries then go by Git LFS
            "HF_HUB_DISABLE_PROGRESS_BARS": "1",
            "ALL_PROXY": self.endpoint,
            "NO_PROXY": "127.0.0.1",
        }

    def sha(self, revision):
        if (sha := self.branches.get(revision, revision)) not in self.commits:
            raise RefusalError(404, "RevisionNotFound" if self.branches else "RepoNotFound")
        return sha

    def files(self, revision):
        return self.commits[self.sha(revision)]

    def commit(self, branch, files):
        sha = self.branches[branch] = blob_id(b"%d" % len(self.commits))
        self.commits[sha] = files
        return sha

    def read(self, path, recursive):
        """JSON, or a file with its headers."""
        match path.replace(f"/kernels/{REPO}/", "/repo/").split("/")[1:]:
            case ["api", "organizations", name, "overview"]:
                return {"name": name, "trustedKernelPublisher": self.trusted}
            case ["api", "repo", "refs"]:
                refs = [{"name": b, "ref": f"refs/heads/{b}", "targetCommit": sha} for b, sha in self.branches.items()]
                return {"branches": refs, "converts": [], "tags": []}
            case ["api", "repo", "revision", revision]:
                siblings = [{"rfilename": name} for name in self.files(revision)]
                return {"id": REPO, "sha": self.sha(revision), "siblings": siblings}
            case ["api", "repo", "tree", revision, *below]:
                return self._tree(self.files(revision), PurePosixPath(*below), recursive)
            case ["repo", "resolve", revision, *name] if "/".join(name) in self.files(revision):
                data = self.files(revision)["/".join(name)]
                return data, {"ETag": f'"{etag(data)}"', "X-Repo-Commit": self.sha(revision)}
        raise RefusalError(404, "EntryNotFound")

    def _tree(self, files, below, recursive):
        entries = {}
        for name, data in files.items():
            path = PurePosixPath(name)
            entries |= {folder: {"type": "directory", "oid": "0" * 40} for folder in path.parents[:-1]}
            entries[path] = {"type": "file", "oid": blob_id(data), "size": len(data)}
            if is_binary(data):
                entries[path]["lfs"] = {"oid": etag(data), "size": len(data), "pointerSize": 130}
        wanted = (path for path in entries if (below in path.parents if recursive else below == path.parent))
        return [{"path": str(path), **entries[path]} for path in wanted]

    def write(self, path, body):
        match path.replace(f"/kernels/{REPO}", "/repo").split("/")[1:]:
            case ["api", "validate-yaml"]:
                return {}
            case ["api", "repos", "create"]:
                url = {"url": f"{self.endpoint}/kernels/{REPO}"}
                if self.branches:
                    return 409, url
                self.creation = json.loads(body)
                self.commit("main", {".gitattributes": b"*.bin filter=lfs\n"})
                return url
            case ["api", "repo", "branch", branch]:
                if branch in self.branches:
                    raise RefusalError(409, "The branch exists")
                self.branches[branch] = self.sha("main")
                return {}
            case ["api", "repo", "preupload", branch]:
                return {"files": [self._upload_mode(self.files(branch), **file) for file in json.loads(body)["files"]]}
            case ["repo.git", "info", "lfs", "objects", "batch"]:
                objects = json.loads(body)["objects"]
                for file in (file for file in objects if file["oid"] not in self.large_files):
                    file["actions"] = {"upload": {"href": f"{self.endpoint}/storage"}}
                return {"objects": objects}
            case ["storage"]:
                self.large_files[etag(body)] = body
                return {}
            case ["api", "repo", "commit", branch]:
                self.before_commit()
                sha = self.commit(branch, self._changed(branch, map(json.loads, body.splitlines())))
                return {"commitOid": sha, "commitUrl": f"{self.endpoint}/kernels/{REPO}/commit/{sha}"}
        raise RefusalError(404, "RepoNotFound")

    def _upload_mode(self, files, path, sample, size):
        mode = "lfs" if is_binary(base64.b64decode(sample)) else "regular"
        return {
            "path": path,
            "uploadMode": mode,
            "shouldIgnore": False,
            "oid": etag(files[path]) if path in files else None,
        }

    def _changed(self, branch, lines):
        files = dict(self.files(branch))
        for line in lines:
            match line["key"], line["value"]:
                case "header", {"parentCommit": parent} if parent != self.branches[branch]:
                    raise RefusalError(412, "A commit has happened since")
                case "file", {"path": path, "content": content}:
                    files[path] = base64.b64decode(content)
                case "lfsFile", {"path": path, "oid": oid}:
                    files[path] = self.large_files[oid]
                case "deletedFile", {"path": path}:
                    del files[path]
        return files


class Handler(BaseHTTPRequestHandler):
    def answer(self):
        hub, url = self.server.hub, urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        hub.requests.append(self.path)
        try:
            if self.command in ("GET", "HEAD"):
                result = hub.read(unquote(url.path), "recursive=true" in url.query.lower())
            elif self.command == "PUT" or self.headers["Authorization"] == f"Bearer {TOKEN}":
                result = hub.write(unquote(url.path), body)
            else:
                raise RefusalError(401, "Invalid credentials in Authorization header")
        except RefusalError as refusal:
            status, reason = refusal.args
            return self.send(status, b"", {"X-Error-Code" if status == 404 else "X-Error-Message": reason})
        match result:
            case bytes(data), dict(headers):
                self.send(200, data, headers)
            case int(status), dict(value):
                self.send(status, json.dumps(value).encode(), {})
            case value:
                self.send(200, json.dumps(value).encode(), {})

    def send(self, status, body, headers):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_GET = do_HEAD = do_POST = do_PUT = do_CONNECT = answer

    def log_message(self, *args):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 64  # clients transfer many files at once


@contextlib.contextmanager
def serve():
    with Server(("127.0.0.1", 0), Handler) as server:
        server.hub = Hub(f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server.hub
        finally:
            server.shutdown()
    assert not [path for path in server.hub.requests if not path.startswith("/")], "a client asked for another host"
