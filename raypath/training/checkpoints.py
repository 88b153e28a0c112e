"""Saves and restores the state of training between epochs, without pickle."""

from dataclasses import dataclass, field

import numpy as np
import torch

from raypath.storage import files
from raypath.storage.files import Arrays

_SLOTS = 2


@dataclass
class Progress:
    """The scores of each epoch so far, and the weights of the best."""

    curves: list[dict[str, float]] = field(default_factory=list)
    best_epoch: int = -1
    best_weights: Arrays = field(default_factory=dict)


def weights_of(network: torch.nn.Module) -> Arrays:
    """Returns a copy of a network's state, as arrays."""
    return {name: tensor.numpy(force=True).copy() for name, tensor in network.state_dict().items()}


def set_weights(network: torch.nn.Module, weights: Arrays) -> None:
    """Loads the arrays that `weights_of` returned into a network."""
    network.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})


class Checkpoints:
    """The checkpoints of one fit. It writes to two files in turn, so that a kill in mid-write leaves one whole."""

    def __init__(self, folder: str, network: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
        self._uris = [f"{folder}/{slot}.safetensors" for slot in range(_SLOTS)]
        self._network = network
        self._optimizer = optimizer

    def save(self, progress: Progress) -> None:
        arrays = {
            "curves": files.json_array(progress.curves),
            "epochs": np.array([len(progress.curves), progress.best_epoch]),
            **files.prefixed("now", weights_of(self._network)),
            **files.prefixed("best", progress.best_weights),
        }
        for parameter, moments in self._optimizer.state_dict()["state"].items():
            arrays |= {f"optimizer/{parameter}/{name}": value.numpy(force=True) for name, value in moments.items()}
        files.write_arrays(self._uris[0], arrays)
        self._uris.reverse()

    def restore(self) -> Progress:
        """Loads the latest whole checkpoint, if any, into the network and optimizer, and returns its progress."""
        saved = {}
        for uri in self._uris:
            if arrays := files.read_arrays(uri):
                saved[uri] = arrays
        if not saved:
            return Progress()
        latest = max(saved, key=lambda uri: saved[uri]["epochs"][0])
        arrays = saved[latest]
        if self._uris[0] == latest:  # the next save must not overwrite it
            self._uris.reverse()
        set_weights(self._network, files.unprefixed("now", arrays))
        parameters = list(self._network.parameters())
        state: dict[int, dict[str, torch.Tensor]] = {}
        for key, value in files.unprefixed("optimizer", arrays).items():
            parameter, name = key.split("/")
            # A fused optimizer walks a parameter and its moments in step, so they must be laid out alike.
            weights = parameters[int(parameter)]
            moment = torch.tensor(value)
            if value.shape == weights.shape:
                moment = torch.empty_like(weights).copy_(moment)
            state.setdefault(int(parameter), {})[name] = moment
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": state})
        return Progress(
            curves=files.from_json_array(arrays["curves"]),
            best_epoch=int(arrays["epochs"][1]),
            best_weights=files.unprefixed("best", arrays),
        )
