"""What every use of MLflow keeps to: no telemetry, no chatter and no password in a message."""

import logging
import os
import re


def quiet_mlflow() -> None:
    """Imports MLflow, which reads these settings only then."""
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
    os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "5")  # about a minute, where MLflow's 7 are four
    import mlflow

    logging.getLogger(mlflow.__name__).setLevel(logging.ERROR)


def in_brief(error: Exception) -> str:
    """What went wrong, without MLflow's account of each retry."""
    text = without_password(str(error)).strip()
    return "it does not answer." if "Max retries exceeded" in text else text.partition("\n")[0]


def without_password(text: str) -> str:
    """The text with user names and passwords taken out of its addresses."""
    return re.sub(r"//[^/\s]*@", "//", text)
