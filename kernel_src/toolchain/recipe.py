"""What one variant is compiled from."""

import inspect
from dataclasses import dataclass, field
from typing import Any

import triton

from ..abi import AbiType


@dataclass(frozen=True)
class Recipe:
    """A kernel with its compile-time parameters. The manifest lists them, lower-cased, for the runtime to choose by."""

    kernel: triton.JITFunction
    warps: int
    params: dict[str, Any]
    options: dict[str, Any] = field(default_factory=dict)  # for the Triton backend
    one_block: bool = False  # whether that is all its grid, so that a unit needs no room for more

    @property
    def name(self) -> str:
        words = [self.kernel.__name__]
        for key, value in self.params.items():
            if isinstance(value, bool):
                words.append(key if value else f"not_{key}")
            else:
                words.append(value if isinstance(value, str) else f"{key}{value}")
        return "-".join([*words, f"warps{self.warps}"]).lower()

    @property
    def arguments(self) -> dict[str, type[AbiType]]:
        parameters = inspect.signature(self.kernel.fn).parameters
        return {name: p.annotation for name, p in parameters.items() if issubclass(p.annotation, AbiType)}

    def multiple_of(self, argument: type[AbiType]) -> int:
        return argument.multiple_of if self.params.get("ALIGNED", True) else 1
