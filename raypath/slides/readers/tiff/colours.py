"""How the samples of a TIFF page become colours or intensities."""

import numpy as np
from tifffile import COMPRESSION, PHOTOMETRIC, PLANARCONFIG, TIFF, TiffPage

from raypath.errors import SourceError
from raypath.slides.readers.decoding import jpeg2000_is_subsampled, jpeg2000_states_colour
from raypath.slides.readers.tiff.images import TiffImage
from raypath.slides.readers.tiff.segments import JPEG_2000, Segments

# Those that any build of libtiff reads, and that leave the colour space alone.
LIBTIFF_LOSSLESS = (
    COMPRESSION.NONE,
    COMPRESSION.LZW,
    COMPRESSION.PACKBITS,
    COMPRESSION.DEFLATE,
    COMPRESSION.ADOBE_DEFLATE,
)
SAVE_AS_RGB = "Save it again as RGB, with JPEG or lossless compression."


def has_plain_samples(image: TiffImage) -> bool:
    """Whether its tiles decode to RGB or to intensities. Raises SourceError if the file leaves that open."""
    page = image.first
    if page.compression not in TIFF.DECOMPRESSORS:
        name = getattr(page.compression, "name", page.compression)
        raise SourceError(f"its compression, {name}, cannot be read. {SAVE_AS_RGB}")
    if page.dtype is None or np.dtype(page.dtype).kind not in "uif":
        return False
    if page.photometric == PHOTOMETRIC.RGB and page.bitspersample < 8:
        return False
    if page.photometric == PHOTOMETRIC.PALETTE:
        return image.is_palette_a_tint
    if page.compression in JPEG_2000 and page.shaped[-1] == 3:
        _require_known_jpeg_2000_colour(page)
    if page.photometric == PHOTOMETRIC.YCBCR:
        return _ycbcr_decodes_to_rgb(page)
    return page.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB)


def _ycbcr_decodes_to_rgb(page: TiffPage) -> bool:
    if page.planarconfig == PLANARCONFIG.CONTIG:
        return page.compression in (COMPRESSION.JPEG, *JPEG_2000)
    # Bio-Formats gives every colour JPEG this tag, also when it compresses the red, green and blue planes apart.
    is_bio_formats = page.parent.is_ome or "Bio-Formats" in page.software
    if is_bio_formats and page.compression == COMPRESSION.JPEG and "ReferenceBlackWhite" not in page.tags:
        return True
    if page.compression in LIBTIFF_LOSSLESS:
        return False
    raise SourceError(
        f"its colour space cannot be known: separate planes tagged YCbCr may hold YCbCr or RGB. {SAVE_AS_RGB}"
    )


def _require_known_jpeg_2000_colour(page: TiffPage) -> None:
    """Refuses JPEG 2000 whose tags and tiles leave open whether it is YCbCr or RGB.

    Aperio's compression codes say what its tiles hold. Other writers borrow the codes without their meaning.
    """
    is_tagged_ycbcr = page.photometric == PHOTOMETRIC.YCBCR
    mentions_ycbcr = is_tagged_ycbcr or page.compression == COMPRESSION.APERIO_JP2000_YCBC
    if not mentions_ycbcr or page.parent.pages.first.description.startswith("Aperio"):
        return
    stream = Segments(page).stream_header()
    if jpeg2000_is_subsampled(stream):
        return
    if is_tagged_ycbcr:
        is_known = not jpeg2000_states_colour(stream) and page.compression != COMPRESSION.APERIO_JP2000_RGB
    else:
        is_known = jpeg2000_states_colour(stream)
    if not is_known:
        raise SourceError(
            "its colour space cannot be known: its tags and its JPEG 2000 tiles do not agree on YCbCr or RGB. "
            f"{SAVE_AS_RGB}"
        )
