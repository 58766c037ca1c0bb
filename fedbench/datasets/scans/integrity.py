"""The checks that SimpleITK leaves out.

It reads a NIfTI file that was cut short, and a MetaImage whose compressed data is damaged, with no error and with
wrong voxels. In NIfTI it also turns NaN and infinity into 0, and asked for `a.nii.gz`, it takes the voxels of `a.nii`
if that is there.
"""

import gzip
import math
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from fedbench.utils.errors import FedbenchError

CHUNK_BYTES = 2**20
NIFTI_FLOATS = {"16": "f4", "64": "f8"}
NIFTI_HEADER_SIZES = (348, 540)


def check_voxels(path: Path, header: Any) -> None:
    """Refuse the file if its voxels are not all there. `header` is an `ImageFileReader` that has read its header."""
    # The header's keys do not tell the format, because a conversion copies those of the source.
    reader_name = header.GetImageIOFromFileName(str(path))
    try:
        if reader_name == "NiftiImageIO":
            _check_nifti(path, header)
        elif reader_name == "MetaImageIO":
            _check_metaimage(path)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise FedbenchError(f"{path} is damaged or cut short. Write or copy it again.") from error


def _check_nifti(path: Path, header: Any) -> None:
    twin = path.with_suffix("")
    if path.suffix.lower() == ".gz" and twin.is_file() and gzip.decompress(path.read_bytes()) != twin.read_bytes():
        raise FedbenchError(f"{path} and {twin.name} beside it differ, and SimpleITK would mix them up. Keep one.")
    floats = NIFTI_FLOATS.get(header.GetMetaData("datatype"))
    missing = math.prod(header.GetSize()) * int(header.GetMetaData("bitpix")) // 8
    with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
        order = "<" if int.from_bytes(file.read(4), "little") in NIFTI_HEADER_SIZES else ">"
        file.seek(int(float(header.GetMetaData("vox_offset"))))
        while missing:
            chunk = file.read(wanted := min(missing, CHUNK_BYTES))
            if len(chunk) < wanted:
                raise EOFError
            if floats and not np.isfinite(np.frombuffer(chunk, order + floats)).all():
                raise FedbenchError(f"{path} holds NaN or infinite values.")
            missing -= wanted
        # gzip compares its checksum on reaching the end.
        file.read(1)


def _check_metaimage(path: Path) -> None:
    fields = {}
    with path.open("rb") as file:
        while b"ElementDataFile" not in fields and (line := file.readline()):
            key, _, value = line.partition(b"=")
            fields[key.strip()] = value.strip()
        if fields.get(b"CompressedData", b"").lower() != b"true":
            return
        place = fields[b"ElementDataFile"].decode()
        data = file.read() if place.upper() == "LOCAL" else (path.parent / place).read_bytes()
    inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)
    while inflater.decompress(data, 16 * CHUNK_BYTES) and not inflater.eof:
        data = inflater.unconsumed_tail
    if not inflater.eof:
        raise EOFError
