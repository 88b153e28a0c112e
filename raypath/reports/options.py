"""The choices that decide which text a report gives."""

from dataclasses import dataclass

# Raise it when the same file would give another text. Saved models keep their own version.
CLEANING_VERSION = 3


@dataclass(frozen=True)
class TextOptions:
    """How reports are read and cleaned.

    Attributes:
        version: 2 reads born-digital pages in drawing order and always drops tables. 3 reads them by position, finds
            drawn tick boxes, and knows more page numbers and barcodes.
        keep_tables: Whether tables and ticked boxes become text, or are dropped.
    """

    version: int = CLEANING_VERSION
    keep_tables: bool = True

    @property
    def is_legacy(self) -> bool:
        return self.version == LEGACY.version


DEFAULT = TextOptions()
LEGACY = TextOptions(version=2, keep_tables=False)
