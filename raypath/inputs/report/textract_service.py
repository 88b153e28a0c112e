"""Calls Amazon Textract, and separates errors that fail one report from errors that would fail every report."""

import random
import time
from collections.abc import Iterator
from typing import Any

from botocore.exceptions import (
    BotoCoreError,
    ClientError,
    NoCredentialsError,
    NoRegionError,
    PartialCredentialsError,
    ProfileNotFound,
)

from raypath.errors import SourceError, StorageError

Reply = dict[str, Any]

FEATURES = ("TABLES", "FORMS")  # tick boxes outside tables, and their labels, come only with FORMS
PATIENCE_S = 3600
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 1.0, 30.0
_ATTEMPTS = 5  # by boto3 itself, after a lost connection or an error on the service's side

_BUSY_CODES = ("ThrottlingException", "ProvisionedThroughputExceededException", "LimitExceededException")
_UNREADABLE_REMEDY = (
    "It takes PDF pages of up to 40 inches a side, without XFA forms, and images of up to 10,000 px. "
    "Save the file again as a plain PDF."
)
_REMEDIES_FOR_ONE_REPORT = {
    "BadDocumentException": _UNREADABLE_REMEDY,
    "UnsupportedDocumentException": _UNREADABLE_REMEDY,
    "DocumentTooLargeException": _UNREADABLE_REMEDY,
    "InvalidParameterException": _UNREADABLE_REMEDY,
    "InvalidS3ObjectException": "Its bucket must be on AWS, in Textract's region, and readable with your credentials.",
    "InvalidKMSKeyException": "Allow kms:Decrypt on the key that encrypts it.",
    "InternalServerError": "Run again.",
}


class TextractError(StorageError):
    """An error that would fail every report, so the run stops as it does when S3 is out of reach."""


class UnknownJobError(SourceError):
    """Textract no longer has the job. It keeps each job for seven days."""


def start_job(uri: str, token: str) -> str:
    """Starts the analysis of an S3 object and returns the job's id. One token gives one job, charged once."""
    bucket, _, name = uri.removeprefix("s3://").partition("/")
    location = {"S3Object": {"Bucket": bucket, "Name": name}}
    reply = _call("start_document_analysis", DocumentLocation=location, FeatureTypes=FEATURES, ClientRequestToken=token)
    return reply["JobId"]


def is_job_usable(job_id: str) -> bool:
    """Returns whether a job is running, or has results that can still be fetched."""
    try:
        return _call("get_document_analysis", JobId=job_id, MaxResults=1)["JobStatus"] != "FAILED"
    except UnknownJobError:
        return False


def replies_of(job_id: str, deadline_s: float) -> list[Reply]:
    """Waits for a job until the Unix time `deadline_s` at most, and returns all of its replies."""
    for _ in _attempts_until(deadline_s):
        replies = [_call("get_document_analysis", JobId=job_id)]
        if replies[0]["JobStatus"] != "IN_PROGRESS":
            while token := replies[-1].get("NextToken"):
                replies.append(_call("get_document_analysis", JobId=job_id, NextToken=token))
            return replies
    raise SourceError("its Textract job is still running. Run again within 7 days to collect it at no new cost.")


def analyse_page(png: bytes) -> Reply:
    """Analyses one page, without a job or S3."""
    return _call("analyze_document", Document={"Bytes": png}, FeatureTypes=FEATURES)


def _call(operation: str, **parameters: Any) -> Reply:
    """Calls a Textract operation, and tries again for up to `PATIENCE_S` while the service is busy."""
    import boto3
    from botocore.config import Config

    for _ in _attempts_until(time.time() + PATIENCE_S):
        try:
            config = Config(retries={"mode": "standard", "total_max_attempts": _ATTEMPTS})
            reply = getattr(boto3.client("textract", config=config), operation)(**parameters)
            return {name: value for name, value in reply.items() if name != "ResponseMetadata"}
        except BotoCoreError as error:
            raise _connection_error(error) from error
        except ClientError as error:
            code = error.response["Error"].get("Code", "")
            if code not in _BUSY_CODES:
                raise _error_for_code(code) from None  # AWS's own message names the account
    raise TextractError(
        f"Textract answered {code} for {PATIENCE_S // 60} minutes. Wait for the account's other jobs, or raise its "
        "quotas, and run again; what was paid for is kept."
    )


def _attempts_until(deadline_s: float) -> Iterator[None]:
    """Yields at once, and then after ever longer pauses until the deadline.

    The pauses vary at random, so that workers do not all try again together.
    """
    pause_s = _FIRST_PAUSE_S
    yield
    while time.time() < deadline_s:
        time.sleep(pause_s * random.uniform(0.5, 1))
        pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)
        yield


def _connection_error(error: BotoCoreError) -> TextractError:
    """Returns the error to raise when a call got no reply from Textract."""
    if isinstance(error, NoRegionError):
        return TextractError("Textract needs a region. Set AWS_DEFAULT_REGION to the bucket's.")
    if isinstance(error, NoCredentialsError | PartialCredentialsError | ProfileNotFound):
        return TextractError(
            f"Textract needs credentials ({error}). Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE."
        )
    return TextractError(
        f"Textract is out of reach ({type(error).__name__}). Check the network, that AWS_DEFAULT_REGION has Textract, "
        "and AWS_ENDPOINT_URL, and run again; what was paid for is kept."
    )


def _error_for_code(code: str) -> Exception:
    """Returns the error to raise for one of Textract's error codes."""
    if code == "InvalidJobIdException":
        return UnknownJobError("Textract no longer knows its job. Run again to start another.")
    if code in _REMEDIES_FOR_ONE_REPORT:
        return SourceError(f"Textract answered {code}. {_REMEDIES_FOR_ONE_REPORT[code]}")
    if code == "AccessDeniedException":
        return TextractError(
            "These credentials may not use Textract. Allow them textract:StartDocumentAnalysis, "
            "textract:GetDocumentAnalysis and textract:AnalyzeDocument."
        )
    return TextractError(
        f"Textract answered {code}. Check that the credentials are current and that AWS_ENDPOINT_URL does not lead "
        "elsewhere, and run again; what was paid for is kept."
    )
