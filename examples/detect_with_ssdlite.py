"""torchvision's SSDlite as one program, from a photograph to its final boxes.

    python examples/detect_with_ssdlite.py [PHOTO]

Without a photograph it takes one from scikit-image.
"""

import sys

import torch
from PIL import Image, ImageOps
from torchvision.models import detection
from torchvision.ops import clip_boxes_to_image
from torchvision.transforms.functional import to_tensor

import wgtorch


class Detector(torch.nn.Module):
    """An SSD whose post-processing has fixed shapes. Rows past the last detection are zeros."""

    def __init__(self, ssd):
        super().__init__()
        self.ssd = ssd.eval()

    def forward(self, image):
        ssd = self.ssd
        images, _ = ssd.transform([image])
        features = list(ssd.backbone(images.tensors).values())
        head, (anchors,) = ssd.head(features), ssd.anchor_generator(images, features)
        boxes = ssd.box_coder.decode_single(head["bbox_regression"][0], anchors)
        boxes = clip_boxes_to_image(boxes, images.image_sizes[0])

        # The best candidates of each class but the background, whatever their scores.
        scores, places = head["cls_logits"][0].softmax(-1).T[1:].topk(ssd.topk_candidates)
        labels = torch.arange(len(scores)).repeat_interleave(ssd.topk_candidates) + 1
        boxes, scores = boxes[places.flatten()], scores.flatten()
        kept = wgtorch.nms(
            boxes,
            scores,
            ssd.nms_thresh,
            ssd.detections_per_img,
            labels=labels,
            score_threshold=ssd.score_thresh,
        )

        found = kept >= 0
        boxes = detection.transform.resize_boxes(
            boxes[kept], images.image_sizes[0], image.shape[1:]
        )
        return {
            "boxes": boxes * found[:, None],
            "scores": scores[kept] * found,
            "labels": labels[kept] * found,
        }


if __name__ == "__main__":
    if sys.argv[1:]:
        photo = ImageOps.exif_transpose(Image.open(sys.argv[1])).convert("RGB")
    else:
        import skimage.data

        photo = Image.fromarray(skimage.data.coffee())
    weights, image = detection.SSDLite320_MobileNet_V3_Large_Weights.COCO_V1, to_tensor(photo)
    detector = Detector(detection.ssdlite320_mobilenet_v3_large(weights=weights))

    with wgtorch.Runner(wgtorch.export(detector, image)) as runner:
        result = runner(image)
    for box, score, label in zip(*result.values(), strict=True):
        if score > 0.5:
            print(f"{weights.meta['categories'][label]} {score:.2f} at {box.int().tolist()}")
