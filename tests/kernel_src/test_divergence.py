"""Looks for a fault of ptxas 12.8 in every NVIDIA binary.

It may turn a masked load or store into a branch, leave out the instruction that joins the warp again, and go on to
reuse uniform registers, of which a warp has one set. The threads that come second then find what the first left, such
as a row count in place of a pointer. Two stores of a run-time type, one after the other, bring this about.
"""

import re
import struct
import subprocess
from typing import NamedTuple

import pytest
import triton

from kernel_src.targets import TARGETS
from skinny_kernels.formats import TILED
from skinny_kernels.runtime.manifest import read_manifest


class SassLine(NamedTuple):
    guard: str
    text: str
    successors: list[int]


def parse(sass):
    lines = re.findall(r"^ +/\*(\w+)\*/ +(@\S+ )?([^;]*);", sass, re.MULTILINE)
    indices = {int(address, 16): index for index, (address, _, _) in enumerate(lines)}
    code = []
    for index, (_, guard, text) in enumerate(lines):
        targets = [indices[int(address, 16)] for address in re.findall(r"^BRA.* (0x\w+)", text)]
        ends = re.match("BRA|EXIT", text) and not guard and "," not in text
        code.append(SassLine(guard, text, [i for i in targets + [index + 1] * (not ends) if i < len(lines)]))
    return code


def skips_an_access(code, branch):
    """Whether it jumps over straight code with a load or store that has no predicate of its own."""
    target, at, found = code[branch].successors[0], branch + 1, False
    while at < target and len(code[at].successors) == 1 and code[at].successors[0] > at:
        found |= bool(re.match("STG|LDG", code[at].text)) and not code[at].guard
        (at,) = code[at].successors
    return found and at == target


def writes_uniforms_before_joining(code, start):
    seen, pending = set(), [start]
    while pending:
        index = pending.pop()
        if index not in seen and not re.match("BSYNC|WARPSYNC|BAR", code[index].text):
            seen.add(index)
            pending += code[index].successors
    return any(re.match(r"\S+ UR\d", code[index].text) for index in seen)


def faults(sass):
    code = parse(sass)
    branches = [i for i, each in enumerate(code) if each.guard and each.text.startswith("BRA")]
    return [
        i for i in branches if skips_an_access(code, i) and writes_uniforms_before_joining(code, code[i].successors[0])
    ]


def instructions(cubin):
    """The bytes of its one executable section."""
    (first,), (size, count) = struct.unpack_from("<Q", cubin, 0x28), struct.unpack_from("<HH", cubin, 0x3A)
    headers = [struct.unpack_from("<IIQQQQ", cubin, first + i * size) for i in range(count)]
    (section,) = [cubin[at : at + length] for _, _, flags, _, at, length in headers if flags & 4]
    return section


def disassemblies(variants, target, folder):
    """In one run, since nvdisasm takes far longer to start than to read a binary. An instruction has 16 bytes."""
    sections = [instructions(variant.read()) for variant in variants]
    (folder / "code").write_bytes(b"".join(sections))
    command = [triton.knobs.nvidia.nvdisasm.path, "-ndf", "-b", target.replace("sm_", "SM"), folder / "code"]
    lines = iter(re.findall(r"^ +/\*\w+\*/.*\n", subprocess.check_output(command, text=True), re.MULTILINE))
    return ["".join(next(lines) for _ in range(len(section) // 16)) for section in sections]


@pytest.mark.slow
@pytest.mark.parametrize("target", [name for name, target in TARGETS.items() if target.backend == "cuda"])
def test_no_split_warp_writes_a_uniform_register(target, tmp_path):
    variants = read_manifest(target).variants
    for variant, sass in zip(variants, disassemblies(variants, target, tmp_path), strict=True):
        # Weights in tiles are masked by the warp, so their loads split none.
        tiled = variant.params.get("weight") in TILED or variant.kernel.startswith("dequantize_")
        assert "EXIT" in sass and not faults(sass.replace("LDG.E.NA", "NOP") if tiled else sass), variant.name


def test_the_fault_is_found():
    sass = """
        /*61f0*/  @!P0 BRA 0x6390 ;
        /*6210*/  STG.E.U16 desc[UR24][R4.64+0x20], R13 ;
        /*6390*/  NOP ;
        /*63a0*/  LEA R2, P1, R0.reuse, UR4, 0x1 ;
        /*63b0*/  ULDC UR4, c[0x0][0x288] ;
        /*6500*/  EXIT ;
"""
    assert faults(sass) == [0] and not faults(sass.replace("NOP", "BSYNC B0"))
