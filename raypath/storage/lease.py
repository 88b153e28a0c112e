"""One job at a time in an output, without locks: a job keeps rewriting a marker, and a dead job's stands still."""

import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from raypath.errors import InputError
from raypath.storage import files

_BEAT_S = 3.0
_BEATS_UNTIL_DEAD = 4


@contextmanager
def leased(output: str) -> Iterator[None]:
    """Holds a folder. Of jobs that come at once, the first by its clock gets it.

    Raises:
        InputError: A live job has it, or it cannot be written to.
    """
    folder, name = f"{output}/cache/running", f"{time.time_ns()}-{uuid.uuid4().hex}.json"
    marker: dict[str, Any] = {"machine": socket.gethostname(), "holds": False, "beats": 0}
    left = threading.Event()

    def beat() -> None:
        while not left.wait(_BEAT_S):
            marker["beats"] += 1
            with suppress(OSError):  # the work itself will meet that, and say so
                files.write_json(f"{folder}/{name}", marker)

    heart = threading.Thread(target=beat, daemon=True)
    try:
        try:
            files.write_json(f"{folder}/{name}", marker)
            heart.start()
            rivals = [other for other in files.names_below(folder) if other != name]
            machine = _live_rival(folder, rivals, name)
        except OSError as error:
            raise InputError(f"{output} cannot be written to ({error}). Mend that, or name another folder.") from None
        if machine is not None:
            raise InputError(
                f"{output} is in use by another raypath job, on {machine}. Wait for that one or stop it, or name "
                f"another folder; to share the bags, set bag_store: {output}."
            )
        marker["holds"] = True
        yield
    finally:
        left.set()
        if heart.is_alive():
            heart.join()
        with suppress(OSError):
            files.remove_file(f"{folder}/{name}")


def _live_rival(folder: str, rivals: list[str], own: str) -> str | None:
    """The machine of a job that has the better claim and is alive. Markers of dead jobs are removed."""
    seen = {name: files.read_json(f"{folder}/{name}") for name in rivals}
    deadline_s = time.monotonic() + _BEATS_UNTIL_DEAD * _BEAT_S
    while seen and time.monotonic() < deadline_s:
        time.sleep(_BEAT_S / 6)
        for name, before in list(seen.items()):
            now = files.read_json(f"{folder}/{name}")
            if now is None:
                del seen[name]
            elif now != before and (now["holds"] or name < own):
                return now["machine"]
    for name in seen:
        files.remove_file(f"{folder}/{name}")
    return None
