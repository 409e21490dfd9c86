"""Find objects with DETR on WebGPU, and draw them on the photograph.

    python examples/detect_objects.py [PHOTO] [detections.png]

Without a photograph it takes one from scikit-image.
"""

import sys

from PIL import Image, ImageDraw, ImageOps
from transformers import AutoImageProcessor, DetrForObjectDetection

import wgtorch

NAME = "facebook/detr-resnet-50"

if sys.argv[1:]:
    photo = ImageOps.exif_transpose(Image.open(sys.argv[1])).convert("RGB")
else:
    import skimage.data

    photo = Image.fromarray(skimage.data.coffee())
processor = AutoImageProcessor.from_pretrained(NAME, size={"height": 320, "width": 480})
pixels = processor(photo, return_tensors="pt").pixel_values
model = DetrForObjectDetection.from_pretrained(NAME)

with wgtorch.Runner(wgtorch.export(model, pixels)) as runner:
    result = runner(pixels)  # The model's own output class, so its post-processing applies.
(found,) = processor.post_process_object_detection(result, 0.8, [photo.size[::-1]])

canvas = ImageDraw.Draw(photo)
for score, label, box in zip(found["scores"], found["labels"], found["boxes"], strict=True):
    caption = f"{model.config.id2label[int(label)]} {score:.2f}"
    canvas.rectangle(box.tolist(), outline="lime", width=3)
    canvas.text(
        (box[:2] + 6).tolist(), caption, "white", font_size=18, stroke_width=2, stroke_fill=0
    )
    print(caption)
photo.save(sys.argv[2] if sys.argv[2:] else "detections.png")
