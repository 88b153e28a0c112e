"""`raypath ocr`: reads a report and returns its cleaned text."""

import os
from pathlib import Path

from raypath.errors import InputError, SourceError
from raypath.inputs.report.files import read_file
from raypath.reports.cleaning.clean import CleanText, clean
from raypath.reports.reading.files import read_report
from raypath.storage import files


def ocr(file: str | os.PathLike[str]) -> CleanText:
    """Reads and cleans one report, as a study does before it masks it. Nothing is sent to Textract."""
    uri = files.resolve(os.fspath(file), str(Path.cwd()))
    try:
        return clean(read_report(uri, read_file(uri)))
    except (SourceError, OSError) as error:
        raise InputError(f"{uri}: {error}") from None
