"""The encoders known by a short name, and how any other name finds its weights."""

from dataclasses import dataclass, replace
from pathlib import Path

from raypath.encoders import hub
from raypath.errors import InputError
from raypath.strict import suggest

ENCODING_VERSION = 1


@dataclass(frozen=True)
class Encoder:
    """A frozen network.

    Attributes:
        source: A Hugging Face id or an absolute folder.
        licence: As its model card states it.
        revision: The hub's commit, or a digest of a folder's files.
    """

    source: str
    licence: str = ""
    revision: str = ""

    def fetch(self) -> Path:
        """The folder with this revision's files, downloaded if need be."""
        return hub.fetch(self.source, self.revision or None)

    def pinned(self) -> "Encoder":
        """The same encoder with the revision that this machine has, or else the newest."""
        return replace(self, revision=self.revision or hub.revision_of(self.source))


IMAGE_ENCODERS = {
    "resnet18": Encoder("timm/resnet18.a1_in1k", "Apache-2.0"),
}
TEXT_ENCODERS = {
    "minilm": Encoder("sentence-transformers/all-MiniLM-L6-v2", "Apache-2.0"),
    "sentence-bert": Encoder("sentence-transformers/all-mpnet-base-v2", "Apache-2.0"),
}


def image_encoder(name: str) -> Encoder:
    """Finds a short name, a timm model name, a Hugging Face id or a folder."""
    if name.lower() in IMAGE_ENCODERS:
        return IMAGE_ENCODERS[name.lower()].pinned()
    if "/" in name:
        return Encoder(name.removeprefix("hf-hub:").removeprefix("hf_hub:")).pinned()
    import timm

    try:
        weights = timm.get_pretrained_cfg(name, allow_unregistered=False)
    except RuntimeError:
        weights = None
    if weights is None or not weights.hf_hub_id:
        raise _unknown(name, [*IMAGE_ENCODERS, *timm.list_pretrained()])
    return Encoder(weights.hf_hub_id, weights.license or "").pinned()


def text_encoder(name: str) -> Encoder:
    """Finds a short name, a Hugging Face id or a folder."""
    if name.lower() in TEXT_ENCODERS:
        return TEXT_ENCODERS[name.lower()].pinned()
    if "/" in name:
        return Encoder(name).pinned()
    raise _unknown(name, list(TEXT_ENCODERS))


def _unknown(name: str, known: list[str]) -> InputError:
    return InputError(
        f"There is no encoder '{name}'. {suggest(name, known)} A Hugging Face id (owner/model) or a folder works too."
    )
