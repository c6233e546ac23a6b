"""The op namespace of an installed package. A Hub build replaces this file with one that has its own namespace."""

import torch

ops = torch.ops.skinny_kernels


def add_op_namespace_prefix(op_name: str) -> str:
    return f"skinny_kernels::{op_name}"
