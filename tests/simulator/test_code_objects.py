"""Every AMD binary, without running it."""

import struct
from pathlib import Path

import pytest

from skinny_kernels.runtime.manifest import read_manifest

from . import code_object, program
from .posing import UNITS

each_target = pytest.mark.parametrize("target", UNITS)


@each_target
def test_the_manifest_agrees_with_each_code_object(target):
    for variant in read_manifest(target).variants:
        metadata = code_object.metadata(variant.read())
        (kernel,) = metadata["amdhsa.kernels"]
        theirs = [
            (argument[".offset"], argument[".size"], argument[".value_kind"] == "global_buffer")
            for argument in code_object.explicit_arguments(kernel)
        ]
        ours = [(a.offset, struct.calcsize(a.code), a.code == "Q") for a in variant.arguments]
        scratch_pointers = [(variant.argument_bytes - 16, 8, True), (variant.argument_bytes - 8, 8, True)]
        assert ours + scratch_pointers == theirs, variant.name
        assert (kernel[".name"], kernel[".max_flat_workgroup_size"]) == (variant.kernel, variant.threads)
        assert metadata["amdhsa.target"] == f"amdgcn-amd-amdhsa--{target}"


@each_target
def test_no_binary_holds_a_path(target):
    checkout = bytes(Path(__file__).parents[2])
    for variant in read_manifest(target).variants:
        image = variant.read()
        assert checkout not in image and b"kernel_src" not in image, variant.name


@pytest.mark.slow
@each_target
def test_every_instruction_is_modelled_even_on_paths_that_no_test_takes(target):
    for variant in read_manifest(target).variants:
        assert program.load(code_object.assembly_of(variant.read())).blocks


def test_a_binary_from_elsewhere_is_refused():
    image = read_manifest("gfx942").variants[0].read()
    with pytest.raises(LookupError, match=r"kernel_src\.build"):
        code_object.assembly_of(image[:-1] + b"?")
