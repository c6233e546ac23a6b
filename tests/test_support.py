import pytest
import torch

from . import support


@pytest.mark.parametrize("layout", ["dense", "offset", "padded", "shifted", "every other", "permuted"])
@pytest.mark.parametrize("where", ["before", "after"])
def test_a_write_beside_a_tensor_is_noticed(monkeypatch, layout, where):
    monkeypatch.setitem(support.GUARD_BYTES, "cpu", 256)
    with support.watching_surroundings():
        support.laid_out(torch.ones(2, 3, 5), layout).zero_()
    with pytest.raises(AssertionError, match="guard byte"), support.watching_surroundings():
        view = support.laid_out(torch.ones(2, 3, 5), layout)
        offset = view.storage_offset() - 1 if where == "before" else view[-1, -1, -1].storage_offset() + 1
        view.as_strided((), (), offset).zero_()
