"""A small Fast R-CNN in a plain PyTorch loop, on RegionFeed. It needs torchvision and pycocotools.

    python examples/fast_rcnn.py VOC_ROOT [--epochs N] [--picture FILE]

It learns on the split "trainval". On "test" its proposals are a fixed grid, which knows nothing of the true boxes.
"""

import argparse

import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torch import nn
from torch.nn import functional
from torchvision import io, ops, utils
from torchvision.transforms.functional import to_pil_image

import patchsweep as ps

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("root")
parser.add_argument("--epochs", type=int, default=12)
parser.add_argument("--picture")
options = parser.parse_args()

train, test = (ps.BoxDataset.open(options.root, split) for split in ("trainval", "test"))
settings = {"short_side": 240, "target_weights": (10, 10, 5, 5)}
training, scoring = ps.RegionFeed(train, **settings), ps.RegionFeed(test, 1, train=False, **settings)
classes = len(train.classes) + 1


def block(inputs: int, outputs: int, stride: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())


def guess(maps: torch.Tensor, rois: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Each region's class scores, and its four regression targets."""
    return head(ops.roi_align(maps, rois, 5, 1 / 8, 1, aligned=True)).split([classes, 4], 1)


torch.manual_seed(0)
trunk = nn.Sequential(block(3, 16, 2), block(16, 32, 2), block(32, 48, 2), block(48, 48, 1), block(48, 48, 1))
head = nn.Sequential(nn.Flatten(), nn.Linear(48 * 25, 256), nn.ReLU(), nn.Linear(256, classes + 4))
trunk, head = trunk.to(training.device), head.to(training.device)
optimiser = torch.optim.AdamW([*trunk.parameters(), *head.parameters()], weight_decay=0.05)
schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 2e-3, options.epochs * len(training))
for epoch in range(1, options.epochs + 1):
    for batch in training:
        scores, targets = guess(trunk(batch.images), batch.rois)
        front = batch.labels > 0
        loss = functional.cross_entropy(scores, batch.labels) + (targets - batch.targets)[front].abs().mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
    print(f"epoch {epoch}: loss {loss.item():.3f}", flush=True)


def grid(height: int, width: int) -> torch.Tensor:
    """Squares of several sizes, a third of their side apart."""
    squares = []
    for side in (18, 30, 50, 80, 120):
        corners = torch.cartesian_prod(*(torch.arange(-side / 3, n - side / 2, side / 3) for n in (width, height)))
        squares.append(torch.cat([corners, corners + side], 1))
    return torch.cat(squares)


@torch.no_grad()
def detect(images: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Boxes, labels and scores. The likely proposals are refined and then looked at again."""
    maps, boxes = trunk.eval()(images), grid(*images.shape[2:]).to(images.device)
    for _ in range(2):
        rois = functional.pad(ops.clip_boxes_to_image(boxes, images.shape[2:]), (1, 0))
        scores, targets = guess(maps, rois)
        chance, labels = scores.softmax(1)[:, 1:].max(1)
        boxes, labels, chance = (each[chance > 0.05] for each in (scoring.decode(rois, targets), labels + 1, chance))
    kept = ops.batched_nms(boxes, chance, labels, 0.4)
    return ops.clip_boxes_to_image(boxes[kept], images.shape[2:]), labels[kept], chance[kept]


def entries(image: int, boxes: torch.Tensor, labels: list[int], scores: list[float]) -> list[dict]:
    rows = zip(ops.box_convert(boxes, "xyxy", "xywh").tolist(), labels, scores, strict=True)
    return [{"image_id": image, "category_id": n, "bbox": b, "area": b[2] * b[3], "score": s} for b, n, s in rows]


found, true = [], []
for number, (batch, item) in enumerate(zip(scoring, test, strict=True)):
    boxes, labels, chance = (each.cpu() for each in detect(batch.images))
    boxes *= (torch.tensor(item.size) / batch.sizes[0].cpu()).flip(0).repeat(2)  # back to the stored image's pixels
    found += entries(number, boxes, labels.tolist(), chance.tolist())
    true += entries(number, torch.from_numpy(item.boxes), item.labels.tolist(), [1] * len(item.labels))
    if options.picture and number == 0:
        sure = labels[chance > 0.8].tolist()
        names, colours = [test.classes[n - 1] for n in sure], [("navy", "green", "red")[n % 3] for n in sure]
        drawn = utils.draw_bounding_boxes(io.decode_image(item.image), boxes[chance > 0.8], names, colours, width=2)
        to_pil_image(drawn).save(options.picture)

truth = COCO()
truth.dataset = {
    "images": [{"id": number} for number in range(len(test))],
    "categories": [{"id": label} for label in range(1, classes)],
    "annotations": [entry | {"id": number, "iscrowd": 0} for number, entry in enumerate(true, 1)],
}
truth.createIndex()
score = COCOeval(truth, truth.loadRes(found), "bbox")
score.evaluate()
score.accumulate()
score.summarize()
print(f"AP {score.stats[0]:.3f}, AP50 {score.stats[1]:.3f}")
