"""Page images: PNG, JPEG and TIFF of one or many pages."""

import io
import struct
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np
from PIL import Image, ImageOps

from raypath.errors import SourceError
from raypath.reports.document import Page
from raypath.reports.options import TextOptions
from raypath.reports.reading import ocr

MAX_PAGE_PIXELS = 150_000_000  # an A4 page at 1,200 dpi has 139 million
_TOO_LARGE = f"A page has over {MAX_PAGE_PIXELS:,} pixels. If it is a report and not a slide, save it at 300 dpi."
_DECODING_ERRORS = (OSError, SyntaxError, ValueError, TypeError, EOFError, LookupError, struct.error, UserWarning)


def count_pages(data: bytes) -> int:
    """Counts pages, and checks their size, without decoding them."""
    with _opened(data) as image:
        # Further frames of a JPEG or PNG are previews or animation.
        pages = getattr(image, "n_frames", 1) if image.format == "TIFF" else 1
        for index in range(pages):
            image.seek(index)
            refuse_oversize(*image.size)
        return pages


def refuse_oversize(width_px: int, height_px: int) -> None:
    """Raises a SourceError for a picture too large to decode."""
    if width_px * height_px > MAX_PAGE_PIXELS:
        raise SourceError(_TOO_LARGE)


def read_pages(data: bytes, options: TextOptions, earlier: Mapping[int, Page]) -> Iterator[Page]:
    """Reads each page by OCR, unless it is among those that were read `earlier`."""
    for index in range(count_pages(data)):
        yield ocr.read_scan(draw_page(data, index), options, earlier.get(index))


def draw_page(data: bytes, index: int) -> np.ndarray:
    """Returns one page as uint8 grey levels."""
    with _opened(data) as image:
        image.seek(index)
        return _grey_page(image)


@contextmanager
def _opened(data: bytes) -> Iterator[Image.Image]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            with Image.open(io.BytesIO(data), formats=("PNG", "JPEG", "TIFF")) as image:
                if image.format == "TIFF":
                    # Pillow only warns when a TIFF is cut short, and then leaves out the remaining pages.
                    warnings.filterwarnings("error", "(?i).*(corrupt|truncated)", UserWarning)
                yield image
    except Image.DecompressionBombError as error:
        raise SourceError(_TOO_LARGE) from error
    except _DECODING_ERRORS as error:
        raise SourceError("The file is damaged or is not a PNG, JPEG or TIFF. Copy or export it again.") from error


def _grey_page(image: Image.Image) -> np.ndarray:
    """Converts a page to upright 8-bit grey with square pixels, no larger than OCR needs."""
    x_dpi, y_dpi = map(float, image.info.get("dpi", (1, 1)))
    stretch = x_dpi / y_dpi if y_dpi > 0 and 1 < x_dpi / y_dpi < 3 else 1  # a fax has half as many rows as it should
    page = ImageOps.exif_transpose(image)
    if page.mode.startswith(("I", "F")):
        # Pillow would clip these at 255, and scanners fill anything from 10 to 16 of the bits.
        values = np.nan_to_num(np.asarray(page, np.float32)).clip(min=0)
        page = Image.fromarray((values * (255 / (values.max() or 1))).astype(np.uint8))
    elif page.has_transparency_data:
        page = Image.alpha_composite(Image.new("RGBA", page.size, "white"), page.convert("RGBA"))
    size = np.array([page.width, page.height * stretch])
    width, height = np.ceil(size * min(1, ocr.MAX_SIDE_PX / size.max())).astype(int).tolist()
    return np.asarray(page.convert("L").resize((width, height), Image.Resampling.LANCZOS))
