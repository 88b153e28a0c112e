"""Keeps whole slides' bags as they are stored, unscaled, until a network uses them.

In half precision, twice as many fit the cache and half as many bytes go to a GPU, which then does the scaling.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from raypath.models.scaling import ROWS_AT_ONCE, Scaler
from raypath.storage.bags import Bag
from raypath.training.bag_trainer import MAX_PADDED_INSTANCES


@dataclass(frozen=True, kw_only=True)
class LargeBag(Bag):
    """Features that are not scaled yet. They are too many to share a padded batch with another bag."""

    scaler: Scaler

    def scaled(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        """Returns the scaled features on `device`, rounded to `dtype`."""
        stored = torch.from_numpy(self.features).to(device)
        centre, spread = (torch.tensor(self.scaler.fitted[name], device=device) for name in ("centre", "spread"))
        limit = float(self.scaler.fitted["limit"])
        if device.type == "cpu":
            # NumPy asks for huge pages. In torch's small ones, faults cost more than the arithmetic.
            step = ROWS_AT_ONCE
            scaled = torch.from_numpy(np.empty(stored.shape, f"i{dtype.itemsize}")).view(dtype)
        else:
            step = len(stored)
            scaled = torch.empty_like(stored, dtype=dtype)
        for rows, target in zip(stored.split(step), scaled.split(step), strict=True):
            target.copy_(rows.to(torch.float32, copy=True).sub_(centre).div_(spread).clamp_(-limit, limit))
        return scaled

    def rounded(self) -> "RoundedBag":
        return RoundedBag(self.scaled(torch.device("cpu"), torch.bfloat16).view(torch.int16).numpy(), self.records)


class RoundedBag(Bag):
    """Scaled features as the bits of bfloat16, which NumPy lacks. They take no more of the cache than stored ones."""


def for_network(bag: Bag, scaler: Scaler) -> Bag:
    """Returns a table's or a small bag scaled, and any other as a `LargeBag` to be scaled later."""
    if "levels" in scaler.fitted or 2 * len(bag.features) <= MAX_PADDED_INSTANCES:
        return scaler(bag)
    scaler.require_width(bag)
    return LargeBag(bag.features, bag.records, scaler=scaler)
