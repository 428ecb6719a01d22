"""Read region proposals: NumPy archives, selective-search files and COCO results."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from patchsweep.errors import FileError
from patchsweep.formats import files
from patchsweep.formats.boxes import coco
from patchsweep.formats.boxes.annotated import Annotated, check_corners, clipped, has_area


def _selective_search(path: Path, items: Sequence[Annotated]) -> dict[str, Any]:
    """Its boxes are y1, x1, y2, x2, from 1 and with both ends included."""
    import scipy.io

    with files.reading(path, "a MATLAB file of boxes, in version 7 or older"):
        content = scipy.io.loadmat(path, variable_names=["boxes", "images"])
        cells = content["boxes"].ravel() if content["boxes"].dtype == object else content["boxes"]
        if "images" in content:
            names = [str(np.ravel(name)[0]).strip() for name in content["images"].ravel()]
        else:
            names = [str(item.id) for item in items]
        if len(names) != len(cells):
            raise FileError(f"{path}: has boxes for {len(cells):,} images, but {len(names):,} are to be matched")
        turned = (cell.astype(float)[:, [1, 0, 3, 2]] - (1, 1, 0, 0) if cell.size else cell for cell in cells)
        return dict(zip(names, turned, strict=True))


def _coco_results(path: Path) -> dict[str, Any]:
    found = defaultdict(list)
    for source, entry in coco.entries(path, coco.load(path), "results", image_id=int | str, bbox=list):
        found[str(entry["image_id"])].append(coco.corners_of(entry, source))
    return dict(found)


def read_proposals(source: files.PathLike | Mapping[Any, Any], items: Sequence[Annotated]) -> list[np.ndarray]:
    """For each image, float32 (N, 4) of x1, y1, x2, y2 inside it. Only COCO results may leave an image out."""
    name, suffix = ("proposals", "") if isinstance(source, Mapping) else (str(source), Path(source).suffix.lower())
    if isinstance(source, Mapping):
        found = {str(key): boxes for key, boxes in source.items()}
    elif suffix in (".mat", ".json"):
        found = _selective_search(Path(source), items) if suffix == ".mat" else _coco_results(Path(source))
    else:
        with files.reading(Path(source), "a .npz, .mat or .json file of proposals"), np.load(source) as archive:
            found = dict(archive)
    keys = [next((k for k in (str(i.id), i.image.name, i.image.stem) if k in found), None) for i in items]
    if None in keys and (suffix != ".json" or not any(keys)):
        lacking = items[keys.index(None)]
        raise FileError(f"{name}: has no proposals for {lacking.image}, under {str(lacking.id)!r} or its name")
    results = []
    for key, item in zip(keys, items, strict=True):
        given = np.asarray(found[key] if key else [])
        if given.size and (given.ndim != 2 or given.shape[1] not in (4, 5) or given.dtype.kind not in "uif"):
            raise FileError(f"{name}: {key} has {given.dtype} of shape {given.shape}, not rows of x1, y1, x2, y2")
        corners = given[:, :4] if given.size else np.empty((0, 4))
        check_corners(corners, f"{name}: {key}")
        results.append((boxes := clipped(corners, item.size))[has_area(boxes)])
    return results
