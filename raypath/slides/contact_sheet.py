"""The thumbnails of a slide's scenes, in one picture."""

import io
import math
from collections.abc import Sequence

from PIL import Image, ImageDraw

_SIDE_PX, _GAP_PX, _CAPTION_PX, _CAPTION_WIDTH_PX = 2048, 8, 20, 70
_BACKGROUND = (70, 70, 70)


def draw_contact_sheet(thumbnails: Sequence[bytes]) -> bytes:
    """Returns a JPEG with the thumbnails row by row, each under its scene's number. They are not to one scale."""
    columns = math.ceil(math.sqrt(len(thumbnails)))
    pictures = [Image.open(io.BytesIO(thumbnail)) for thumbnail in thumbnails]
    for picture in pictures:
        picture.thumbnail((_SIDE_PX // columns,) * 2)
    cell_width_px = max(_CAPTION_WIDTH_PX, *(picture.width for picture in pictures)) + _GAP_PX
    cell_height_px = max(picture.height for picture in pictures) + _CAPTION_PX
    rows = math.ceil(len(pictures) / columns)
    sheet = Image.new("RGB", (columns * cell_width_px, rows * cell_height_px), _BACKGROUND)
    for scene, picture in enumerate(pictures):
        row, column = divmod(scene, columns)
        left, top = column * cell_width_px + _GAP_PX // 2, row * cell_height_px
        ImageDraw.Draw(sheet).text((left, top + 2), f"scene {scene}", fill="white", font_size=_CAPTION_PX - 6)
        sheet.paste(picture, (left, top + _CAPTION_PX))
    jpeg = io.BytesIO()
    sheet.save(jpeg, "JPEG", quality=85)
    return jpeg.getvalue()
