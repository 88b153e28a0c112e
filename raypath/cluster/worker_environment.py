"""What the driver has and a worker on another node may lack: credentials, addresses, temporary files and plugins."""

import os
import pickle
import sys
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import s3fs

from raypath import registry
from raypath.errors import RunError, reason_for
from raypath.storage import files

# Not AWS_ROLE_ARN and the like, which name what only one machine has.
_VARIABLES = (
    *("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_PROFILE", "AWS_REGION"),
    *("AWS_DEFAULT_REGION", "AWS_ENDPOINT_URL", "AWS_MAX_ATTEMPTS", "AWS_RETRY_MODE", "AWS_REQUEST_", "AWS_RESPONSE_"),
    *("HF_TOKEN", "HF_ENDPOINT", "MLFLOW_TRACKING_", "RAYPATH_PUBLIC_BUCKETS"),
)


class WorkerEnvironment:
    """Travels inside the work itself, because Ray writes a runtime environment to its logs and dashboard."""

    def __init__(self, temporary: Iterable[Path] = ()) -> None:
        import ray

        self._variables = {name: value for name, value in os.environ.items() if name.startswith(_VARIABLES)}
        self._files: dict[Path, Any] = {path: ray.put(path.read_bytes()) for path in temporary}
        self._plugins = [_portable(plugin) for plugin in registry.decorated_plugins()]

    def unpack(self) -> None:
        """Makes this process like the driver's."""
        import ray

        registry.adopt(self._plugins)
        if any(os.environ.get(name) != value for name, value in self._variables.items()):
            if "AWS_ACCESS_KEY_ID" in self._variables:
                os.environ.pop("AWS_SESSION_TOKEN", None)  # the node's own would not go with the driver's key
            os.environ.update(self._variables)
            s3fs.S3FileSystem.clear_instance_cache()
        for path, content in self._files.items():
            if not path.exists():
                files.write_bytes(str(path), ray.get(content))


@dataclass(frozen=True)
class _Pickled:
    """Loads a plugin's code on a worker when it is first named there, so that a faulty one harms no other study.

    Attributes:
        failure: Why it could not be pickled, if it could not.
    """

    content: bytes = b""
    failure: str = ""

    def __call__(self) -> Any:
        if self.failure:
            raise RunError(f"it cannot be sent to Ray's workers: {self.failure}")
        return _unpickled(self.content)


@cache
def _unpickled(content: bytes) -> Any:
    return pickle.loads(content)


def _portable(plugin: registry.Plugin) -> registry.Plugin:
    """The plugin with its code inside it."""
    from ray import cloudpickle

    if isinstance(plugin.load, _Pickled):  # a worker is handing it on
        return plugin
    if plugin.module in sys.modules:
        # A worker may lack the module, or have imported an earlier version. This stays set, for settings within fits.
        cloudpickle.register_pickle_by_value(sys.modules[plugin.module])
    try:
        return replace(plugin, load=_Pickled(cloudpickle.dumps(plugin.load())))
    except Exception as error:  # noqa: BLE001  It is raised if a study names the plugin.
        return replace(plugin, load=_Pickled(failure=reason_for(error)))
