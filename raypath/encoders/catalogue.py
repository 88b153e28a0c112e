"""From the name in a study to an encoder."""

from dataclasses import replace
from pathlib import Path

from raypath.encoders.plugins import plugin_encoder
from raypath.encoders.presets import IMAGE_ENCODERS, TEXT_ENCODERS
from raypath.encoders.spec import Encoder
from raypath.errors import InputError
from raypath.registry import ENCODERS
from raypath.strict import suggest

ENCODING_VERSION = 1


def image_encoder(name: str, weights: str | None = None) -> Encoder:
    """Finds a preset, a plugin, a timm name, a Hugging Face id, a folder or a YOLO file. `weights` is a local copy."""
    name = name.removeprefix("hf-hub:").removeprefix("hf_hub:")
    if name.endswith(".pt"):
        return Encoder(str(Path(name).absolute()), "AGPL-3.0", layout="yolo").pinned()
    if found := _find(name, weights, IMAGE_ENCODERS):
        return found.pinned()
    import timm

    try:
        known = timm.get_pretrained_cfg(name, allow_unregistered=False)
    except RuntimeError:
        known = None
    if known is None or not known.hf_hub_id:
        raise _unknown(name, [*IMAGE_ENCODERS, *timm.list_pretrained()])
    return Encoder(known.hf_hub_id, known.license or "").pinned()


def text_encoder(name: str, weights: str | None = None) -> Encoder:
    """Finds a preset, a plugin, a Hugging Face id or a folder. `weights` is a preset's local copy."""
    if found := _find(name, weights, TEXT_ENCODERS):
        if found.layout == "module":
            raise InputError(f"The encoder {name} is a torch module, which can read only images. Name a text model.")
        return found.pinned()
    raise _unknown(name, list(TEXT_ENCODERS))


def _find(name: str, weights: str | None, presets: dict[str, Encoder]) -> Encoder | None:
    preset = plugin_encoder(name) or _preset(name, presets)
    if weights is None:
        return preset or (Encoder(name) if "/" in name else None)
    if preset is None or preset.layout == "module":
        raise InputError(
            f"`weights` goes with a preset, and '{name}' is not one. {suggest(name, list(presets))} "
            "For any other model, name its folder as the encoder."
        )
    return replace(preset, source=str(Path(weights).absolute()))


def _preset(name: str, presets: dict[str, Encoder]) -> Encoder | None:
    path = Path(name)
    for short, preset in presets.items():
        if name.lower() in (short, preset.source.lower()):
            return preset
        # A folder beside the study hides a preset of its name, and must not lose the preset's pooling that way.
        if path.is_absolute() and path.name.lower() in (short, Path(preset.source).name.lower()):
            return replace(preset, source=name)
    return None


def _unknown(name: str, known: list[str]) -> InputError:
    known = [*known, *(other for other in ENCODERS if other not in IMAGE_ENCODERS | TEXT_ENCODERS)]
    return InputError(
        f"There is no encoder '{name}'. {suggest(name, known)} A Hugging Face id (owner/model) or a folder works too."
    )
