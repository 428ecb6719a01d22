"""Files laid out as Micro-Manager and Leica's scanners write them."""

import json
import struct
from pathlib import Path

import numpy as np
import tifffile

_PIXELS_AFTER = 162  # bytes from each page's header, where Micro-Manager puts them


def save_micromanager(path, planes, size_um=0.65, **summary):
    """`planes` has a uint8 image for each (channel, slice, frame, position). The resolution is in centimetres."""
    counts = np.max([*planes], 0) + 1
    said = dict(zip(("Channels", "Slices", "Frames", "Positions"), counts.tolist(), strict=True))
    text = json.dumps(said | {"MicroManagerVersion": "2.0.3", "Prefix": "run"} | summary).encode()
    text += b" " * (len(text) % 2)
    description = b"ImageJ=1.53c\nunit=um\nspacing=2.0\n\0"
    content, index = bytearray(40) + text, b""
    for number, (place, plane) in enumerate(planes.items()):
        start, (height, width) = len(content), plane.shape
        after = start + _PIXELS_AFTER + plane.size
        trailer = struct.pack("<4I", *[round(1e4 / size_um), 1] * 2) + b'{"a": 1}\0\0' + description
        trailer += b"\0" * ((after + len(trailer)) % 2)
        tags = [(256, 4, 1, width), (257, 4, 1, height), (258, 3, 1, 8), (262, 3, 1, 1)]
        tags += [(270, 2, len(description), after + 26), (273, 4, 1, start + _PIXELS_AFTER), (277, 3, 1, 1)]
        tags += [(278, 4, 1, height), (279, 4, 1, plane.size), (282, 5, 1, after), (283, 5, 1, after + 8)]
        tags += [(296, 3, 1, 3), (51123, 2, 9, after + 16)]
        following = (after + len(trailer)) * (number + 1 < len(planes))
        content += struct.pack("<H", len(tags)) + b"".join(struct.pack("<HHII", *tag) for tag in tags)
        content += struct.pack("<I", following) + plane.tobytes() + trailer
        index += struct.pack("<5I", *place, start)
    header = [40 + len(text), 54773648, len(content)]
    content += struct.pack("<II", 3453623, len(planes)) + index
    for pointer, mark in ((483765892, 347834724), (99384722, 84720485)):
        header += [pointer, len(content)]
        content += struct.pack("<II", mark, 2) + b"{}"
    content[:40] = b"II*\0" + struct.pack("<9I", *header, 2355492, len(text))
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_bytes(content)


def save_leica(path, colours, top, left, canvas):
    """A slide whose scanned (y, x, 3) part lies at this place on a square canvas."""

    def image(page, pixels, size, corner):
        sides = f'sizeX="{pixels[1]}" sizeY="{pixels[0]}"'
        view = (
            f'sizeX="{size[1] * 500}" sizeY="{size[0] * 500}" offsetX="{corner[1] * 500}" offsetY="{corner[0] * 500}"'
        )
        light = "<illuminationSettings><illuminationSource>brightfield</illuminationSource></illuminationSettings>"
        lens = "<objectiveSettings><objective>20</objective></objectiveSettings>"
        pixels = f'<pixels {sides}><dimension {sides} r="0" ifd="{page}"/></pixels>'
        return f"<image>{pixels}<view {view}/><scanSettings>{lens}{light}</scanSettings></image>"

    images = image(0, (64, 64), (canvas, canvas), (0, 0)) + image(1, colours.shape, colours.shape, (top, left))
    collection = f'<collection sizeX="{canvas * 500}" sizeY="{canvas * 500}">{images}</collection>'
    xml = f'<?xml version="1.0"?><scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">{collection}</scn>'
    with tifffile.TiffWriter(path, bigtiff=True) as tiff:
        tiff.write(np.full((64, 64, 3), 240, np.uint8), tile=(64, 64), description=xml, metadata=None)
        tiff.write(colours, tile=(64, 64), metadata=None, resolution=(2e4, 2e4), resolutionunit=3)


def save_ome_set(folder, planes, ending=".ome.tif", companion=None):
    """One channel in each file. With a `companion` file, only that holds the OME-XML."""
    names = [f"s_C{c}{ending}" for c in range(len(planes))]
    ids = [f"urn:uuid:00000000-0000-0000-0000-00000000000{c}" for c in range(len(planes) + 1)]
    height, width = planes[0].shape
    listed = "".join(
        f'<TiffData FirstC="{c}" IFD="0" PlaneCount="1"><UUID FileName="{name}">{ids[c]}</UUID></TiffData>'
        for c, name in enumerate(names)
    )
    sizes = f'SizeX="{width}" SizeY="{height}" SizeC="{len(planes)}" SizeZ="1" SizeT="1"'
    channels = "".join(f'<Channel ID="Channel:0:{c}" SamplesPerPixel="1"/>' for c in range(len(planes)))
    pixels = f'<Pixels ID="Pixels:0" DimensionOrder="XYCZT" Type="uint8" {sizes}>{channels}{listed}</Pixels>'

    def xml(uuid, body):
        schema = "http://www.openmicroscopy.org/Schemas/OME/2016-06"
        return f'<?xml version="1.0"?><OME xmlns="{schema}" UUID="{uuid}">{body}</OME>'

    Path(folder).mkdir()
    whole = f'<Image ID="Image:0">{pixels}</Image>'
    if companion:
        Path(folder, companion).write_text(xml(ids[-1], whole))
    for name, uuid, plane in zip(names, ids, planes, strict=False):
        body = f'<BinaryOnly MetadataFile="{companion}" UUID="{ids[-1]}"/>' if companion else whole
        tifffile.imwrite(Path(folder, name), plane, description=xml(uuid, body), metadata=None)
