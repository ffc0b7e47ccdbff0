"""`draw`: what a model answered, as a picture."""

from __future__ import annotations

from PIL import Image

from litelower.render.drawing.overlays import draw_boxes, draw_classes, draw_mask
from litelower.render.drawing.timeline import draw_timeline
from litelower.tools.media.pictures import open_picture
from litelower.tools.run_files import FileResult

NO_MEDIA = "results are drawn for pictures and sounds; save those of arrays as .npy or .npz"
NOTHING_KNOWN = (
    "neither the model's metadata nor its last operators show classes, boxes or a mask in its "
    "outputs, so there is nothing to draw; save them as .npz, or for a segmenter give --labels"
)


def draw(result: FileResult, *, min_score: float = 0.5, top: int | None = None) -> Image.Image:
    """Boxes, a mask or the best classes on the picture at its own size, or a sound's timeline.

    Of boxes, those are drawn that score at least `min_score`, and at most `top` of them.
    """
    if result.error:
        raise result.error
    if result.timeline:
        return draw_timeline(result.timeline, result.files[0])
    if result.kind not in ("picture", "sound"):
        raise ValueError(NO_MEDIA)
    if result.detections is None and not result.mask and not result.predictions:
        raise ValueError(NOTHING_KNOWN)
    picture = open_picture(result.files[0], "RGB")
    if result.detections is not None:
        return draw_boxes(picture, result.detections[:top], min_score)
    if result.mask:
        return draw_mask(picture, result.mask)
    return draw_classes(picture, result.predictions)
