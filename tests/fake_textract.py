"""A Textract on loopback, which reads the test's S3 and keeps a bill."""

import base64
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

from raypath.storage import files
from tests.textract_replies import paged


class RefusalError(Exception):
    pass


class FakeTextract:
    """`results` has what each job on given bytes ends with, the last for good. `errors` are answered first, in turn."""

    def __init__(self):
        self.results, self.page_replies, self.errors = {}, [], {}
        self.polls_per_job, self.most_running, self.blocks_per_reply = 2, 100, 7
        self.jobs, self.calls, self.pages_billed, self.pictures = {}, [], 0, []

    def answer(self, operation, request):
        self.calls.append(operation)
        if self.errors.get(operation):
            raise RefusalError(self.errors[operation].pop(0))
        return {"StartDocumentAnalysis": self._start, "GetDocumentAnalysis": self._get, "AnalyzeDocument": self._page}[
            operation
        ](request)

    def _start(self, request):
        token = request["ClientRequestToken"]
        if known := self.jobs.get(token):
            if known["request"] != request:
                raise RefusalError("IdempotentParameterMismatchException")
            return {"JobId": token}
        if len(running := [job for job in self.jobs.values() if job["polls"] > 0]) >= self.most_running:
            running[0]["polls"] -= 1
            raise RefusalError("LimitExceededException")
        uri = "s3://{Bucket}/{Name}".format(**request["DocumentLocation"]["S3Object"])
        results = self.results[files.read_bytes(uri)]
        result = results.pop(0) if len(results) > 1 else results[0]
        self.jobs[token] = {"request": request, "uri": uri, "result": result, "polls": self.polls_per_job}
        self.pages_billed += sum(block["BlockType"] == "PAGE" for block in result.get("Blocks", ()))
        return {"JobId": token}

    def _get(self, request):
        if not (job := self.jobs.get(request["JobId"])):
            raise RefusalError("InvalidJobIdException")
        if job["polls"] > 0:
            job["polls"] -= 1
            if not files.exists(job["uri"]):
                job["result"] = {"JobStatus": "FAILED", "StatusMessage": "removed while it was read"}
            return {"JobStatus": "IN_PROGRESS"}
        return paged(job["result"], self.blocks_per_reply)[int(request.get("NextToken", 0))]

    def _page(self, request):
        self.pictures.append(base64.b64decode(request["Document"]["Bytes"]))
        self.pages_billed += 1
        return self.page_replies.pop(0)


@contextmanager
def serving(fake):
    """Yields the address for AWS_ENDPOINT_URL_TEXTRACT."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            try:
                status, reply = 200, fake.answer(self.headers["X-Amz-Target"].partition(".")[2], request)
            except RefusalError as refusal:
                status = 500 if str(refusal) in ("InternalServerError", "ThrottlingException") else 400
                reply = {"__type": str(refusal), "Message": "arn:aws:iam::123456789012:user/somebody"}
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
