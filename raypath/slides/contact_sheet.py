"""The thumbnails of a slide's scenes, in one picture."""

import io
import math
from collections.abc import Sequence

from PIL import Image, ImageDraw

_SIDE_PX, _GAP_PX, _CAPTION_PX = 2048, 8, 20
_BACKGROUND = (70, 70, 70)


def draw_contact_sheet(thumbnails: Sequence[bytes]) -> bytes:
    """A JPEG with the thumbnails row by row, each under its scene's number. They are not to one scale."""
    count = len(thumbnails)
    columns = math.ceil(math.sqrt(count))
    side_px = _SIDE_PX // columns
    cell_width_px, cell_height_px = side_px + _GAP_PX, side_px + _CAPTION_PX
    sheet = Image.new("RGB", (columns * cell_width_px, math.ceil(count / columns) * cell_height_px), _BACKGROUND)
    for scene, thumbnail in enumerate(thumbnails):
        row, column = divmod(scene, columns)
        left, top = column * cell_width_px + _GAP_PX // 2, row * cell_height_px
        ImageDraw.Draw(sheet).text((left, top + 2), f"scene {scene}", fill="white", font_size=_CAPTION_PX - 6)
        with Image.open(io.BytesIO(thumbnail)) as picture:
            picture.thumbnail((side_px, side_px))
            sheet.paste(picture, (left, top + _CAPTION_PX))
    jpeg = io.BytesIO()
    sheet.save(jpeg, "JPEG", quality=85)
    return jpeg.getvalue()
