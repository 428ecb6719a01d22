"""The cache folder, and the CIFAR downloads in it. Each file appears there whole or not at all."""

import math
import os
from pathlib import Path

import pooch

from patchsweep.errors import FileError
from patchsweep.formats import atomic, files
from patchsweep.formats.records.finding import archive_members

CIFAR_URL = "https://www.cs.toronto.edu/~kriz/"
CIFAR_MD5 = {
    "cifar-10-binary": "c32a1d4ab5d03f1284b67883e8d87530",
    "cifar-100-binary": "03b5dce01913d631647c71ecec9e9cb8",
}
_RETRIES = 2


def cache_folder(given: files.PathLike | None) -> Path:
    return Path(given or os.environ.get("PATCHSWEEP_CACHE") or pooch.os_cache("patchsweep")).expanduser()


def _fetch(archive: Path, md5: str, url: str) -> None:
    fetcher = pooch.Pooch(archive.parent, url.rstrip("/") + "/", {archive.name: f"md5:{md5}"}, None, _RETRIES)
    try:
        fetcher.fetch(archive.name, downloader=pooch.HTTPDownloader(chunk_size=1 << 16))
    except (OSError, ValueError) as error:
        cause = "what arrived is damaged: its MD5 does not match" if "MD5" in str(error) else error
        raise FileError(
            f"{fetcher.get_url(archive.name)}: can't be downloaded ({cause}); try again, or put the file at {archive}"
        ) from None


def downloaded(name: str, cache: files.PathLike | None, url: str | None) -> Path:
    """The folder of a CIFAR archive's files, which can be mapped. A list of them, written last, marks it as whole."""
    folder = cache_folder(cache) / name
    listing = folder / "sizes.txt"

    def sizes() -> str:
        found = (path for path in sorted(folder.iterdir()) if path.name[0] != "." and path != listing)
        return "".join(f"{path.stat().st_size} {path.name!a}\n" for path in found)

    if not listing.is_file() or listing.read_text() != sizes():
        _fetch(archive := folder.with_name(f"{name}.tar.gz"), CIFAR_MD5[name], url or CIFAR_URL)
        for blob in archive_members(archive, lambda _: True):
            with atomic.writing(folder / blob.name, patience=math.inf) as (partial,):
                partial.write_bytes(blob.content)  # type: ignore[arg-type]
        with atomic.writing(listing, patience=math.inf) as (partial,):
            partial.write_text(sizes())
    return folder
