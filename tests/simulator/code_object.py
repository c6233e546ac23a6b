"""What a code object says of itself, and the assembly that it was made from."""

import functools
import struct
from pathlib import Path

import triton

from .faults import Unsupported

_NOTE_SECTION, _AMDGPU_METADATA = 7, 32


def _unpack(stream):
    """One MessagePack value from an iterator of bytes, in the subset that LLVM writes."""

    def number(size):
        return int.from_bytes(bytes(next(stream) for _ in range(size)), "big")

    tag = next(stream)
    if tag < 0x80 or 0xCC <= tag <= 0xCF:
        return tag if tag < 0x80 else number(1 << tag - 0xCC)
    if tag in (0xC2, 0xC3):
        return tag == 0xC3
    if tag < 0x90 or tag == 0xDE:
        return {_unpack(stream): _unpack(stream) for _ in range(tag & 15 if tag < 0x90 else number(2))}
    if tag < 0xA0 or tag == 0xDC:
        return [_unpack(stream) for _ in range(tag & 15 if tag < 0xA0 else number(2))]
    if tag < 0xC0 or tag == 0xD9:
        return bytes(next(stream) for _ in range(tag & 31 if tag < 0xC0 else number(1))).decode()
    raise Unsupported(f"the MessagePack tag {tag:#x}")


ELF_HEADER_BYTES = 64


def _section_headers(header):
    (first,), (size, count) = struct.unpack_from("<Q", header, 0x28), struct.unpack_from("<HH", header, 0x3A)
    return range(first, first + size * count, size)


def image_size(header):
    """HIP is given no length. The linker puts the section headers last."""
    return _section_headers(header).stop


def metadata(image):
    """The AMDGPU note: "amdhsa.target" and "amdhsa.kernels"."""
    for header in _section_headers(image):
        _, kind, _, _, at = struct.unpack_from("<IIQQQ", image, header)
        if kind == _NOTE_SECTION:
            name_size, size, note = struct.unpack_from("<III", image, at)
            if note == _AMDGPU_METADATA:
                start = at + 12 + -(-name_size // 4) * 4
                return _unpack(iter(image[start : start + size]))
    raise Unsupported("a code object with no metadata")


def explicit_arguments(kernel):
    """Those that the caller passes. HIP fills in the hidden ones."""
    return [argument for argument in kernel[".args"] if not argument[".value_kind"].startswith("hidden_")]


@functools.cache
def _cached_binaries():
    by_size = {}
    for path in Path(triton.knobs.cache.dir).glob("*/*.hsaco"):
        by_size.setdefault(path.stat().st_size, []).append(path)
    return by_size


@functools.cache
def assembly_of(image):
    """Triton assembles a binary from this text, and keeps the two side by side in its cache."""
    for _ in range(2):
        for path in _cached_binaries().get(len(image), ()):
            if path.read_bytes() == image:
                return path.with_suffix(".amdgcn").read_text()
        _cached_binaries.cache_clear()
    raise LookupError("Triton's cache does not hold this binary. Run `python -m kernel_src.build` on this machine.")
