"""What the driver has and a worker on another node may lack: credentials, addresses and temporary files."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import s3fs

from raypath.storage import files

# Not AWS_ROLE_ARN and the like, which name what only one machine has.
_VARIABLES = (
    *("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_PROFILE", "AWS_REGION"),
    *("AWS_DEFAULT_REGION", "AWS_ENDPOINT_URL", "AWS_MAX_ATTEMPTS", "AWS_RETRY_MODE", "AWS_REQUEST_", "AWS_RESPONSE_"),
    *("HF_TOKEN", "HF_ENDPOINT", "MLFLOW_TRACKING_", "RAYPATH_PUBLIC_BUCKETS"),
)


class Provisions:
    """Travels inside the work itself, because Ray writes a runtime environment to its logs and dashboard."""

    def __init__(self, temporary: Iterable[Path] = ()) -> None:
        import ray

        self._variables = {name: value for name, value in os.environ.items() if name.startswith(_VARIABLES)}
        self._files: dict[Path, Any] = {path: ray.put(path.read_bytes()) for path in temporary}

    def unpack(self) -> None:
        """Makes this process like the driver's."""
        import ray

        if any(os.environ.get(name) != value for name, value in self._variables.items()):
            if "AWS_ACCESS_KEY_ID" in self._variables:
                os.environ.pop("AWS_SESSION_TOKEN", None)  # the node's own would not go with the driver's key
            os.environ.update(self._variables)
            s3fs.S3FileSystem.clear_instance_cache()
        for path, content in self._files.items():
            if not path.exists():
                files.write_bytes(str(path), ray.get(content))
