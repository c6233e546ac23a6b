"""The op tests again, with every private name of torch replaced by its public stand-in."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from skinny_kernels.runtime import torch_private

FORCED = os.environ.get("SKINNY_KERNELS_PUBLIC_TORCH") == "1"


@pytest.mark.slow
@pytest.mark.parametrize("gpu", ["gfx942", "cuda"])
def test_the_ops_pass_on_the_stand_ins(gpu):
    """One target is enough, and a few random cases, since the stand-ins are all on the host."""
    if gpu == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU, and torch sees none")
    chosen = f"({gpu} or switch) and not every_pair_of_widths and not every_code"  # which are about the kernels alone
    options = ["-q", "-p", "no:cacheprovider", "--hypothesis-profile", "brief", "-k", chosen]
    command = [sys.executable, "-m", "pytest", Path(__file__).parent, *options, "-m", "not slow and not private_torch"]
    result = subprocess.run(
        command, env=os.environ | {"SKINNY_KERNELS_PUBLIC_TORCH": "1"}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout[-5000:] + result.stderr


def test_the_switch_decides_which_names_are_used():
    """Without the switch, this fails if torch has renamed something that the quick path needs."""
    assert (torch_private.tensor_check([torch.ones(1)]) is None) == FORCED
    assert bool(torch_private.is_watched()) == FORCED
    assert (torch_private.increment_version is torch.autograd.graph.increment_version) == FORCED
