"""What `check` says of one input."""

import math
from dataclasses import dataclass, field

from rich.filesize import decimal

from raypath.wording import counted


@dataclass(frozen=True)
class Workload:
    """A rough upper estimate, from headers alone."""

    tiles: int = 0
    pages: int = 0
    cells: int = 0
    core_seconds: float = 0
    disk_bytes: float = 0


@dataclass(frozen=True)
class InputSummary:
    """One input: how many patients have it, how many of its files are still to do, and what that will take."""

    patients: int
    files: int = 0
    prepared: int = 0
    workload: Workload = field(default_factory=Workload)
    mask_terms: tuple[str, ...] | None = None
    columns: tuple[int, int] | None = None  # numeric, categorical
    textract_pages: int | None = None  # that would be sent and paid for

    def lines(self) -> list[str]:
        """For the terminal. The first follows the input's name."""
        lines = [self._amounts()]
        if self.textract_pages is not None:
            lines.append(f"Pages to send to Amazon Textract, which charges for each: {self.textract_pages:,}")
        if self.mask_terms is not None:
            lines.append(f"Masked: {', '.join(['morphology codes', *self.mask_terms])}")
        return lines

    def _amounts(self) -> str:
        if self.columns:
            return f"{self.patients} patients, {self.columns[0]} numeric and {self.columns[1]} categorical columns."
        text = f"{self.files} files of {self.patients} patients, {self.prepared} prepared."
        if not self.workload.core_seconds:
            return text
        return f"{text} To do: {_in_words(self.workload)}."


def _in_words(work: Workload) -> str:
    amounts = {"at most {:,} tiles, ": work.tiles, "{:,} pages, ": work.pages, "up to {:,} cells, ": work.cells}
    amount = "".join(words.format(count) for words, count in amounts.items() if count)
    if work.core_seconds > 3600:
        time = f"{work.core_seconds / 3600:.1f} core-hours"
    else:
        time = counted(math.ceil(work.core_seconds / 60), "core-minute")
    basis = " with ResNet-18, if all of it is tissue" if work.tiles else ""
    return f"{amount}roughly {time} and {decimal(int(work.disk_bytes))}{basis}"
