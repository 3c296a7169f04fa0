"""A Hugging Face Hub and an S3 on loopback."""

import hashlib
import json
import logging
import re
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


@dataclass
class Hub:
    url: str = ""
    revisions: dict = field(default_factory=dict)  # (repo, revision) -> commit
    commits: dict = field(default_factory=dict)  # commit -> {name: (bytes, SHA-256)}
    gated: dict = field(default_factory=dict)  # repo -> the token that opens it
    faults: list = field(default_factory=list)  # for the next downloads: cut, corrupt, stall, 503
    outage: str | None = None  # for listings: 503 or stall
    limits: list = field(default_factory=list)  # for the next requests: a 429's headers, or None
    downloads: list = field(default_factory=list)
    stalled: threading.Event = field(default_factory=threading.Event)
    closing: threading.Event = field(default_factory=threading.Event)

    def publish(self, repo, files, revision="main"):
        """`files` maps each name to a path or to bytes."""
        contents = {n: f if isinstance(f, bytes) else f.read_bytes() for n, f in files.items()}
        commit = hashlib.sha1(f"{repo} {len(self.commits)}".encode()).hexdigest()
        self.commits[commit] = {n: (c, hashlib.sha256(c).hexdigest()) for n, c in contents.items()}
        self.revisions[repo, revision] = self.revisions[repo, commit] = commit
        return commit


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server.hub, urlsplit(self.path).path
        if hub.limits and (headers := hub.limits.pop(0)) is not None:
            return self._answer(429, headers)
        listing = re.fullmatch(r"/api/models/([^/]+/[^/]+)/revision/(.+)", path)
        match = listing or re.fullmatch(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", path)
        if not match or not any(repo == match[1] for repo, _ in hub.revisions):
            return self._answer(404, {"X-Error-Code": "RepoNotFound"})
        commit = hub.revisions.get((match[1], unquote(match[2])))
        if commit is None:
            return self._answer(404, {"X-Error-Code": "RevisionNotFound"})
        if listing:
            return self._list(hub, match[1], commit)
        token = hub.gated.get(match[1])
        if token and self.headers["Authorization"] != f"Bearer {token}":
            return self._answer(401, {"X-Error-Code": "GatedRepo"})
        return self._send_file(hub, commit, unquote(match[3]))

    do_HEAD = do_GET

    def _list(self, hub, repo, commit):
        if hub.outage == "stall":
            return hub.closing.wait()
        names = [{"rfilename": name} for name in hub.commits[commit]]
        body = json.dumps({"id": repo, "sha": commit, "siblings": names}).encode()
        return self._answer(503) if hub.outage else self._answer(200, {}, body)

    def _send_file(self, hub, commit, name):
        content, etag = hub.commits[commit][name]
        headers = {"ETag": f'"{etag}"', "X-Repo-Commit": commit}
        fault = None
        if self.command == "GET":
            hub.downloads.append(name)
            fault = hub.faults.pop(0) if hub.faults else None
        if fault == "503":
            return self._answer(503)
        if fault == "corrupt":
            content = content[:-1] + bytes([content[-1] ^ 1])
        self._answer(
            200, headers, content, len(content) // 2 if fault in ("cut", "stall") else None
        )
        if fault == "stall":
            hub.stalled.set()
            hub.closing.wait()
        return None

    def _answer(self, status, headers=(), body=b"", only=None):
        with suppress(ConnectionError):
            self.send_response(status)
            for name, value in dict(headers, **{"Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body[:only])

    def log_message(self, *_):
        pass


@contextmanager
def running_hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.hub = hub = Hub(f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield hub
        finally:
            hub.closing.set()
            server.shutdown()


@contextmanager
def running_s3():
    """Yield a client, which has made the bucket `models`, and the environment that reaches it."""
    import boto3
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        url = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
        client = boto3.Session("test", "test", region_name="us-east-1").client(
            "s3", endpoint_url=url
        )
        client.create_bucket(Bucket="models")
        environ = {
            "AWS_ENDPOINT_URL_S3": url,
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        yield client, environ
        # moto's state outlives its server.
        for each in client.list_objects_v2(Bucket="models").get("Contents", []):
            client.delete_object(Bucket="models", Key=each["Key"])
    finally:
        server.stop()
