"""Keeps two jobs from using one output folder at once, without file locks.

A running job rewrites its marker file at every heartbeat. A marker that stops changing belongs to a dead job.
"""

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
    """Holds an output folder for this job. Of jobs that start together, the earliest by its own clock gets it.

    Raises:
        InputError: A running job holds the folder, or it cannot be written to.
    """
    folder = f"{output}/cache/running"
    name = f"{time.time_ns()}-{uuid.uuid4().hex}.json"
    marker: dict[str, Any] = {"machine": socket.gethostname(), "holds": False, "beats": 0}
    released = threading.Event()

    def beat() -> None:
        while not released.wait(_BEAT_S):
            marker["beats"] += 1
            with suppress(OSError):  # the job's other writes will hit the same error, and report it
                files.write_json(f"{folder}/{name}", marker)

    heartbeat = threading.Thread(target=beat, daemon=True)
    try:
        try:
            files.write_json(f"{folder}/{name}", marker)
            heartbeat.start()
            rivals = [marker_name for marker_name in files.names_below(folder) if marker_name != name]
            machine = _machine_of_live_rival(folder, rivals, name)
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
        released.set()
        if heartbeat.is_alive():
            heartbeat.join()
        with suppress(OSError):
            files.remove_file(f"{folder}/{name}")


def _machine_of_live_rival(folder: str, rivals: list[str], our_name: str) -> str | None:
    """Returns the machine of a running job that holds the folder or started earlier, or None if there is none.

    If there is none, the rivals' remaining markers are removed, as those of dead jobs.
    """
    first_markers = {name: files.read_json(f"{folder}/{name}") for name in rivals}
    deadline_s = time.monotonic() + _BEATS_UNTIL_DEAD * _BEAT_S
    while first_markers and time.monotonic() < deadline_s:
        time.sleep(_BEAT_S / 6)
        for name, before in list(first_markers.items()):
            now = files.read_json(f"{folder}/{name}")
            if now is None:
                del first_markers[name]
            elif now != before and (now["holds"] or name < our_name):
                return now["machine"]
    for name in first_markers:
        files.remove_file(f"{folder}/{name}")
    return None
