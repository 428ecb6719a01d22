"""Image files as other programs write them, and models whose answers are known without running a sweep."""

import nibabel
import numpy as np
import rasterio
import torch
import zarr
from ome_zarr.format import FormatV04, FormatV05
from ome_zarr.writer import write_multiscales_metadata
from torch import nn

import patchsweep as ps

UTM = {"crs": "EPSG:32633", "transform": rasterio.Affine(10, 0, 500_000, 0, -10, 4_600_000)}
AFFINE = np.array([[0, -0.5, 0, 30], [0.5, 0, 0, -20], [0, 0, 2, 7], [0, 0, 0, 1.0]])
UNITS = {"t": ("time", "second"), "c": ("channel", None)} | dict.fromkeys("zyx", ("space", "micrometer"))


def noise(*shape, dtype=np.uint8, seed=0):
    return np.random.default_rng(seed).integers(1, 250, shape).astype(dtype)


def save_raster(path, pixels, mask=None, **options):
    count, height, width = pixels.shape
    with rasterio.open(path, "w", None, width, height, count, dtype=pixels.dtype, **UTM | options) as raster:
        raster.write(pixels)
        if mask is not None:
            raster.write_mask(mask)


def save_nifti(path, volume, affine=AFFINE):
    image = nibabel.Nifti1Image(volume.T, affine)
    image.header.set_xyzt_units("mm", "sec")
    nibabel.save(image, path)


def save_ome_zarr(path, pixels, axes, scale, version="0.5", origin=None, levels=1, **options):
    group, datasets = zarr.create_group(path, zarr_format=3 if version == "0.5" else 2), []
    for level in range(levels):
        step = [2**level if axis in "yx" else 1 for axis in axes]
        group.create_array(f"s{level}", data=pixels[tuple(slice(None, None, n) for n in step)], **options)
        transforms = [{"type": "scale", "scale": np.multiply(scale, step, dtype=float).tolist()}]
        transforms += [{"type": "translation", "translation": origin}] * bool(origin)
        datasets.append({"path": f"s{level}", "coordinateTransformations": transforms})
    described = [{"name": a, "type": UNITS[a][0]} | ({"unit": UNITS[a][1]} if a != "c" else {}) for a in axes]
    write_multiscales_metadata(group, datasets, FormatV05() if version == "0.5" else FormatV04(), described)


def brightest(channels=1, rank=2, classes="1=low,7=<high & bright>", **options):
    """It says whether the brightest pixel of channel 0 in a patch of side 3 is above 235."""
    last = nn.Linear(channels, 2)
    with torch.no_grad():
        last.weight.zero_()[1, 0], last.bias[0], last.bias[1] = 1, 235.5, 0
    first = getattr(nn, f"Conv{rank}d")(channels, channels, 1, bias=False)
    nn.init.dirac_(first.weight)
    net = nn.Sequential(first, getattr(nn, f"MaxPool{rank}d")(3), nn.Flatten(), last)
    return ps.convert(net, 3, recipe=[*range(channels)], peak=1, classes=classes, **options)


def expected(plane, axes=None):
    from scipy.ndimage import maximum_filter

    return np.where(maximum_filter(plane, 3, mode="mirror", axes=axes) > 235, 7, 1).astype(np.uint8)


def threshold(channels=1, rank=2, classes="1=dark,2=bright", **options):
    """It says whether channel 0 is above 128."""
    net = getattr(nn, f"Conv{rank}d")(channels, 2, 1)
    with torch.no_grad():
        net.weight.zero_()[1, 0], net.bias[0], net.bias[1] = 1, 128.5, 0
    return ps.convert(net, 1, recipe=[*range(channels)], peak=1, classes=classes, **options)


def thresholded(pixels):
    return (1 + (pixels > 128)).astype(np.uint8)


def save_plate(path, fields, version="0.4"):
    """`fields` has a (t, c, z, y, x) array for each path, such as "B/3/0"."""
    root = zarr.create_group(path, zarr_format=3 if version == "0.5" else 2)

    def describe(group, kind, said):
        if version == "0.5":
            group.attrs["ome"] = {"version": version, kind: said}
        else:
            group.attrs[kind] = said | {"version": version}

    wells = sorted({tuple(name.split("/")[:2]) for name in fields})
    rows, columns = (sorted({well[axis] for well in wells}) for axis in (0, 1))
    listed = [{"path": f"{r}/{c}", "rowIndex": rows.index(r), "columnIndex": columns.index(c)} for r, c in wells]
    names = {"rows": [{"name": name} for name in rows], "columns": [{"name": name} for name in columns]}
    describe(root, "plate", names | {"wells": listed} | ({"version": version} if version == "0.5" else {}))
    for well in map("/".join, wells):
        own = [{"path": name.rpartition("/")[2]} for name in fields if name.startswith(f"{well}/")]
        describe(root.require_group(well), "well", {"images": own})
    for name, pixels in fields.items():
        save_ome_zarr(f"{path}/{name}", pixels, "tczyx", [1, 1, 2, 0.5, 0.5], version)
