"""An S3 server that keeps a log, and can be made to fail or to act at a chosen request."""

import logging
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass

from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server


@dataclass(frozen=True)
class Request:
    line: str
    access_key: str


class FlakyS3:
    """Patterns are searched for in lines such as `PUT /bucket/key?query`."""

    def __init__(self):
        self.log, self._rules, self._lock = [], [], threading.Lock()
        self._moto = DomainDispatcherApplication(create_backend_app)
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._server = make_server("127.0.0.1", 0, self._serve, threaded=True)
        self.url = f"http://127.0.0.1:{self._server.port}"
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def seen(self, pattern):
        return [request for request in self.log if re.search(pattern, request.line)]

    @contextmanager
    def failing(self, pattern, status, code, times=None):
        """Answers the first `times` matching requests, or all, with an error."""
        with self._rule(pattern, lambda count: (status, code) if times is None or count <= times else None):
            yield

    @contextmanager
    def at(self, pattern, action, nth=1):
        """Calls `action` while the nth matching request waits, and then fails that request."""
        acted = threading.Event()

        def react(count):
            if count != nth:
                return None
            action()
            acted.set()
            return 500, "InternalError"

        with self._rule(pattern, react):
            yield acted
        assert acted.is_set(), f"fewer than {nth} requests matched {pattern}"

    @contextmanager
    def _rule(self, pattern, react):
        self._rules.append(rule := {"pattern": pattern, "react": react, "count": 0})
        try:
            yield
        finally:
            self._rules.remove(rule)

    def _serve(self, environ, start_response):
        line = f"{environ['REQUEST_METHOD']} {environ['PATH_INFO']}?{environ['QUERY_STRING']}".removesuffix("?")
        for rule in [rule for rule in self._rules if re.search(rule["pattern"], line)]:
            with self._lock:
                count = rule["count"] = rule["count"] + 1
            if error := rule["react"](count):
                environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
                start_response(f"{error[0]} {error[1]}", [("Content-Type", "application/xml")])
                return [f"<Error><Code>{error[1]}</Code><Message>{error[1]}</Message></Error>".encode()]
        key = re.search(r"Credential=([^/]+)", environ.get("HTTP_AUTHORIZATION", ""))
        self.log.append(Request(line, key[1] if key else ""))
        return self._moto(environ, start_response)


def s3_environment(url, key="testing", secret="testing"):
    return {
        "AWS_ENDPOINT_URL": url,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_ACCESS_KEY_ID": key,
        "AWS_SECRET_ACCESS_KEY": secret,
    }


@contextmanager
def serving_s3(patch):
    """Starts a server and points this process at it."""
    import s3fs

    server = FlakyS3()
    for name, value in s3_environment(server.url).items():
        patch.setenv(name, value)
    for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN", "AWS_ENDPOINT_URL_S3"):
        patch.delenv(name, raising=False)
    s3fs.S3FileSystem.clear_instance_cache()
    try:
        yield server
    finally:
        server.close()
        s3fs.S3FileSystem.clear_instance_cache()
