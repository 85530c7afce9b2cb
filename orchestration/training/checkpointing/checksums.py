"""Fills in the checksums of an archive that torch has written without them, which takes it a third of the time."""

import struct
import zipfile
import zlib
from typing import BinaryIO

_CHUNK_BYTES = 2**22
# Places and sizes in the zip format.
_LOCAL_HEADER, _LOCAL_LENGTHS_AT, _LOCAL_CRC_AT = 30, 26, 14
_DIRECTORY_ENTRY, _DIRECTORY_LENGTHS_AT, _DIRECTORY_CRC_AT = 46, 28, 16
_HAS_DESCRIPTOR, _DESCRIPTOR_CRC_AT = 0x08, 4


def add_checksums(file: BinaryIO) -> None:
    with zipfile.ZipFile(file) as archive:
        entries, in_directory = archive.infolist(), archive.start_dir
    for entry in entries:
        file.seek(entry.header_offset + _LOCAL_LENGTHS_AT)
        file.seek(entry.header_offset + _LOCAL_HEADER + sum(struct.unpack("<2H", file.read(4))))
        checksum = 0
        for left in range(entry.file_size, 0, -_CHUNK_BYTES):
            checksum = zlib.crc32(file.read(min(left, _CHUNK_BYTES)), checksum)
        has_descriptor = entry.flag_bits & _HAS_DESCRIPTOR
        beside_data = file.tell() + _DESCRIPTOR_CRC_AT if has_descriptor else entry.header_offset + _LOCAL_CRC_AT
        for place in (beside_data, in_directory + _DIRECTORY_CRC_AT):
            file.seek(place)
            file.write(struct.pack("<I", checksum))
        file.seek(in_directory + _DIRECTORY_LENGTHS_AT)
        in_directory += _DIRECTORY_ENTRY + sum(struct.unpack("<3H", file.read(6)))
