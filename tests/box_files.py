"""One small data set in each annotation format. Each object is a marker in its class's colour on black."""

import json
from pathlib import Path

import numpy as np
import PIL.Image

CLASSES = ("blue", "green", "red")
COLOURS = {"blue": (0, 0, 255), "green": (0, 255, 0), "red": (255, 0, 0)}
IMAGES = {  # the height and width, then each object's class and x1, y1, x2, y2
    "a1": ((61, 97), [("red", 3, 5, 40, 31), ("blue", 70, 20, 97, 61)]),
    "a2": ((101, 53), [("green", 0, 0, 21, 47)]),
    "a3": ((67, 89), []),
    "a4": ((113, 59), [("red", 31, 70, 55, 99)]),
    "a10": ((43, 211), [("green", 150, 9, 190, 30), ("blue", 11, 11, 60, 40)]),
}


def paint(folder, images=IMAGES):
    Path(folder).mkdir(parents=True)
    for stem, (size, objects) in images.items():
        pixels = np.zeros((*size, 3), np.uint8)
        for name, x1, y1, x2, y2, *_ in objects:
            pixels[y1:y2, x1:x2] = COLOURS[name]
        PIL.Image.fromarray(pixels).save(Path(folder, f"{stem}.png"))


def voc_text(stem, size, objects):
    def element(name, x1, y1, x2, y2, difficult=0):
        box = f"<bndbox><xmin>{x1 + 1}</xmin><ymin>{y1 + 1}</ymin><xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox>"
        return f"<object><name>{name}</name><difficult>{difficult}</difficult>{box}</object>\n"

    head = f"<filename>{stem}.png</filename><size><width>{size[1]}</width><height>{size[0]}</height></size>\n"
    return f"<annotation>\n{head}{''.join(element(*each) for each in objects)}</annotation>\n"


def voc(images=IMAGES):
    paint("voc/JPEGImages", images)
    for folder in ("Annotations", "ImageSets/Main"):
        Path("voc", folder).mkdir(parents=True)
    for stem, described in images.items():
        Path(f"voc/Annotations/{stem}.xml").write_text(voc_text(stem, *described))
    Path("voc/ImageSets/Main/val.txt").write_text("a2\na4\n")
    return "voc"


def coco(images=IMAGES):
    paint("coco/val2017", images)
    content = {
        "images": [],
        "annotations": [],
        "categories": [{"id": 9 - 3 * n, "name": CLASSES[2 - n]} for n in range(3)],
    }
    for number, (stem, ((height, width), objects)) in enumerate(images.items(), 100):
        content["images"].append({"id": number, "file_name": f"{stem}.png", "height": height, "width": width})
        for name, x1, y1, x2, y2, *crowd in objects:
            ids = {"image_id": number, "category_id": 3 + 3 * CLASSES.index(name), "iscrowd": sum(crowd)}
            content["annotations"].append(ids | {"bbox": [x1, y1, x2 - x1, y2 - y1]})
    Path("coco/annotations").mkdir()
    Path("coco/annotations/captions_val2017.json").write_text("{}")
    Path(path := "coco/annotations/instances_val2017.json").write_text(json.dumps(content, indent=1))
    return path


def yolo(images=IMAGES):
    paint("yolo/images/val", images)
    Path("yolo/labels/val").mkdir(parents=True)
    Path("yolo/data.yaml").write_text("names:\n" + "".join(f"  {n}: {name}\n" for n, name in enumerate(CLASSES)))
    for stem, ((height, width), objects) in images.items():
        rows = [
            (CLASSES.index(name), (x1 + x2) / 2 / width, (y1 + y2) / 2 / height, (x2 - x1) / width, (y2 - y1) / height)
            for name, x1, y1, x2, y2 in objects
        ]
        if rows:
            Path(f"yolo/labels/val/{stem}.txt").write_text("".join(" ".join(map(str, row)) + "\n" for row in rows))
    return "yolo"
