"""Where and with whom a model is fitted."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Team:
    """The processes that share one fit, through torch's default process group. One alone needs no group."""

    rank: int = 0
    size: int = 1

    def add_up(self, tensor: "torch.Tensor") -> None:
        """Replaces a tensor by its sum over the team."""
        if self.size > 1:
            import torch.distributed

            torch.distributed.all_reduce(tensor)


@dataclass(frozen=True)
class Context:
    """What a fit needs besides patients.

    Attributes:
        seed: Decides initial weights, the order of patients and dropout.
        device: Where networks compute.
        team: Who shares each batch.
        cache_bytes: How much memory may keep bags between epochs.
        checkpoints: A folder to resume from and save to.
        checkpoint_every_s: The least time between checkpoints.
        on_epoch: Is told the share of the epochs that are done.
    """

    seed: int = 0
    device: str = "cpu"
    team: Team = Team()
    cache_bytes: float = 1e9
    checkpoints: str | None = None
    checkpoint_every_s: float = 20
    on_epoch: Callable[[float], None] = lambda share: None
