"""What the S3 server of the `s3` fixture really sent, and faults put in its way."""

from collections.abc import Callable
from dataclasses import dataclass, field

from moto.moto_server.werkzeug_app import DomainDispatcherApplication


@dataclass
class Served:
    """Each request's method, path and bytes of body. `fault` may answer a GET with a status and S3 error code."""

    requests: list[tuple[str, str, int]] = field(default_factory=list)
    fault: Callable[[str], tuple[str, str] | None] = lambda path: None

    def gets(self, ending=""):
        return [size for method, path, size in self.requests if method == "GET" and path.endswith(ending)]


def watch(monkeypatch):
    served, answer = Served(), DomainDispatcherApplication.__call__

    def watched(application, environ, start_response):
        method, path = environ["REQUEST_METHOD"], environ["PATH_INFO"]
        if method == "GET" and (fault := served.fault(path)):
            start_response(fault[0], [("Content-Type", "application/xml")])
            return [f"<Error><Code>{fault[1]}</Code><Message>planted</Message></Error>".encode()]
        body = b"".join(answer(application, environ, start_response))
        served.requests.append((method, path, len(body)))
        return [body]

    monkeypatch.setattr(DomainDispatcherApplication, "__call__", watched)
    return served
