"""Checks of what every encoder must do."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from raypath.encoders.catalogue import image_encoder, text_encoder
from raypath.encoders.images import TileEncoder
from raypath.encoders.spec import Encoder
from raypath.testing.assertions import require, require_close

_TEXTS = ("benign margin", "tumour tumour clear margin clear")
_PASSAGE_TOKENS = 80


def check_encoder(name: str | Encoder, /, *, text: bool = False, side_px: int = 224) -> None:
    """Checks that an encoder gives each tile a distinct vector, which is the same alone and when loaded again.

    Args:
        name: As in a study, or a description.
        text: Whether it reads reports instead of tiles.
        side_px: The side of the tiles.
    """
    samples: Sequence[Any]
    if text:
        encoder = text_encoder(name) if isinstance(name, str) else name
        samples = _TEXTS
        load = _load_for_text
    else:
        encoder = image_encoder(name) if isinstance(name, str) else name
        noise = np.random.default_rng(0).integers(100, size=(side_px, side_px, 3))
        samples = [(noise + colour).astype(np.uint8) for colour in ((150, 50, 100), (20, 120, 150))]
        load = _load_for_tiles
    features = load(encoder)(samples)
    require(features.ndim == 2 and len(features) == 2, f"It must give (samples, width), not {features.shape}.")
    require(not np.array_equal(*features), "Different samples must get different features.")
    rule = "A sample's features must be finite, and the same alone and after the encoder is loaded again."
    require_close(load(encoder)(samples[:1])[0], features[0], rule, atol=2e-3, rtol=2e-3)


def _load_for_tiles(encoder: Encoder) -> Callable[[Sequence[Any]], np.ndarray]:
    return TileEncoder.load(encoder, "cpu", "fp32")


def _load_for_text(encoder: Encoder) -> Callable[[Sequence[Any]], np.ndarray]:
    from raypath.encoders.texts import PassageEncoder

    encode = PassageEncoder(encoder, "cpu", _PASSAGE_TOKENS)
    return lambda texts: np.vstack([bag.features for bag in encode(texts)])
