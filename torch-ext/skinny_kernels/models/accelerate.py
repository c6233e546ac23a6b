"""`accelerate` and `restore`."""

import warnings
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from .. import layers
from ..formats import QuantizedWeight
from ..runtime import devices
from ..runtime.layout import KERNEL_DTYPES
from . import hf, swaps
from .decode.decoder import UnfusableError
from .decode.drafting import SPECULATES, check_speculate
from .decode.install import install, uninstall
from .decode.survey import Decoding, survey, why_unfused
from .decode.ways import RefutedError
from .matching import match
from .quantize.apply import choose_layers, owners, quantize_layers
from .quantize.dropped_scales import check_scales_applied
from .quantize.experts import QuantizedExperts, load_adapter
from .quantize.linear import QuantizedLinear
from .quantize.patterns import Weights, read_rules
from .stock_code import Witness


@dataclass
class Report:
    """What `accelerate` did. Print it for a summary."""

    swapped: dict[str, str] = field(default_factory=dict)  # module name -> our layer
    left: dict[str, str] = field(default_factory=dict)  # module name -> its class, and why
    quantised: dict[str, str] = field(default_factory=dict)  # linear layer's name -> its format
    unquantised: dict[str, str] = field(default_factory=dict)  # with `weights`: a layer's or a weight's name -> why
    decoding: Decoding = "eager"  # how `generate` runs a step, with the model's own generation config
    unfused: str | None = None  # why that is not "fused", nor "graph" if it is "eager"
    notes: list[str] = field(default_factory=list)  # where the swapped layers will run PyTorch's code, and why

    def __str__(self) -> str:
        counts = ", ".join(f"{count} {layer}" for layer, count in Counter(self.swapped.values()).items())
        lines = [f"Swapped {counts or 'nothing'}."]
        lines += [f"Left {count} {reason}." for reason, count in Counter(self.left.values()).items()]
        lines += [f"Quantised {count} Linear: {how}." for how, count in Counter(self.quantised.values()).items()]
        lines += [
            f"Did not quantise {count} weights: {why}." for why, count in Counter(self.unquantised.values()).items()
        ]
        replayed = "replayed from a graph, but " if self.decoding == "graph" else ""
        lines.append(f"Decoding is {replayed}not fused: {self.unfused}." if self.unfused else "Decoding is fused.")
        return "\n".join(lines + self.notes)


def accelerate(model: Any, *, weights: Weights = None, group_size: int = 128, speculate: bool = True) -> Report:
    """Run the model's RMSNorms, linear layers and SwiGLU MLPs on our kernels, in place, and fuse its decoding.

    It first tries one short step both ways. If the results differ, it leaves the model as it was, and says so.
    Call it again after moving the model or changing its weights: until then those layers run a little slower.

    Args:
        model: any module, or a transformers pipeline.
        weights: None changes and copies no weight. "fp8", "mxfp4", "nvfp4", or "int1" to "int8", quantises the linear
            layers and the experts for good. Activations, embeddings, routers and the head stay 16-bit.
            A mapping such as {"down_proj": "int8", "*": "int4"}
            gives each layer the format, or the None, of the first pattern that matches whole parts of its name.
            It takes in the head only by naming it.
        group_size: 32, 64 or 128 integers of a row share a scale and a zero point. In FP8, a whole row shares a scale.
        speculate: whether `generate` may check several tokens in a step, where the text repeats itself. It changes no
            bit of any result.
    """
    check_speculate(speculate)
    model, rules, report = _module_of(model), read_rules(weights, group_size), Report()
    check_scales_applied(model)
    chosen: dict[str, str] = {}
    if rules:
        foreign = {m for m in model.modules() if not swaps.may_replace(m, m.__dict__.get(hf.forward_slot(m)))}
        chosen, report.unquantised = choose_layers(model, rules, foreign)
    _undo(model)
    plan, generators = _plan(model, report), []
    try:
        _mark_resident(plan)
        if fault := swaps.refute(plan):
            warnings.warn(f"skinny-kernels leaves this {type(model).__name__} as it was: {fault}", stacklevel=2)
            raise RefutedError(fault)
        generators = install(model, speculate)
        report.unfused = why_unfused(generators[0])
    except RefutedError as reason:
        _undo(model)
        return Report(unfused=str(reason), notes=["The model was left as it was: nothing was swapped or quantised."])
    except UnfusableError as reason:
        report.unfused = str(reason)

    if chosen:
        quantize_layers(model, chosen, group_size)
        _mark_resident(plan := _plan(model, report))
        if generators:
            try:  # other kernels run now, so the step is tried again
                report.unfused = why_unfused(install(model, speculate)[0])
            except RefutedError as reason:
                report.unfused = str(reason)
    for module, layer in plan.items():
        if not isinstance(module, QuantizedLinear):
            swaps.swap(module, layer)
    if any(isinstance(module, QuantizedExperts) for module in model.modules()):
        for owner in owners(model):  # for good, as the experts are
            owner.__dict__["load_adapter"] = swaps.Override(owner, "load_adapter", load_adapter, Witness((), ()))
    if generators:
        report.decoding, report.unfused = survey(generators[0], report.unfused)
    report.notes += _notes(plan)
    if hasattr(model, "set_use_kernels"):
        model.__dict__["set_use_kernels"] = swaps.Override(model, "set_use_kernels", _set_use_kernels, Witness((), ()))
    return report


def restore(model: Any) -> None:
    """Undo `accelerate`. Quantised layers stay as they are, with a warning: their 16-bit weights are gone."""
    _undo(model := _module_of(model))
    if count := sum(isinstance(module, QuantizedLinear) for module in model.modules()):
        warnings.warn(
            f"restore leaves {count} quantised layers on skinny-kernels, because their 16-bit weights are gone. "
            "Every other layer is restored. For the 16-bit model, load it again.",
            stacklevel=2,
        )


def _module_of(model: Any) -> nn.Module:
    module = model if isinstance(model, nn.Module) else getattr(model, "model", None)
    if not isinstance(module, nn.Module):
        raise TypeError(f"model must be a torch module or a pipeline, not {type(model).__name__}; see load")
    return module


def _plan(model: nn.Module, report: Report) -> dict[nn.Module, str]:
    """Our layer for each module that gets one."""
    plan: dict[nn.Module, str] = {}
    for name, module in model.named_modules():
        layer, reason = match(module)
        if isinstance(module, QuantizedLinear):
            module.make_native()
            layer, reason, report.quantised[name] = "QuantizedLinear", None, module.describe()
        elif isinstance(module, QuantizedExperts):
            continue  # its stacks are reported
        elif layer is not None and not swaps.can_swap(module):
            layer, reason = None, "other code has replaced its forward"
        if reason is not None:
            report.left[name] = f"{type(module).__name__}: {reason}"
        if layer is not None:
            plan[module] = report.swapped[name] = layer
    return plan


def _weights(plan: dict[nn.Module, str]) -> dict[nn.Module, Any]:
    """As the ops take them, but for those that are offloaded."""
    return {
        module: module.operands()[0] if isinstance(module, QuantizedLinear) else weight
        for module in plan
        if (weight := module._parameters.get("weight")) is not None and not weight.is_meta
    }


def _mark_resident(plan: dict[nn.Module, str]) -> None:
    weights = _weights(plan)
    for device in {weight.data.device for weight in weights.values()}:
        if device.type == "cuda":
            torch.cuda.synchronize(device)  # from here on, nothing is still writing a weight
    for module, weight in weights.items():
        if not hf.is_sharded(weight):  # a DTensor's writes need not show in its shard's stamp
            module.__dict__[layers.RESIDENT] = layers.stamp(weight)


def _notes(plan: dict[nn.Module, str]) -> list[str]:
    sizes: Counter[tuple[torch.device, Any]] = Counter()
    for weight in _weights(plan).values():
        kind = weight.format if isinstance(weight, QuantizedWeight) else weight.dtype
        sizes[weight.data.device, kind] += weight.data.nbytes
    notes = []
    for (device, kind), size in sizes.most_common():
        if (gpu := devices.gpu_of(device)) is None:
            notes.append(f"There are no kernels for {device}, so the layers there run on PyTorch.")
        elif not gpu.manifest.select(weight=KERNEL_DTYPES.get(kind, kind)):
            advice = " Use bf16." if 2 * size > sizes.total() else ""  # adapters and norms are fp32 on purpose
            notes.append(f"There are no kernels for {kind} on {device}, so those layers run on PyTorch.{advice}")
    return list(dict.fromkeys(notes))


def _undo(model: nn.Module) -> None:
    uninstall(model)
    for module in model.modules():
        module.__dict__.pop(layers.RESIDENT, None)
        swaps.unswap(module)
    model.__dict__.pop("set_use_kernels", None)


def _set_use_kernels(model: Any, *args: Any, **kwargs: Any) -> None:
    """transformers calls this from `train()` and `eval()`, and it resets every hooked layer, ours included."""
    speculate = all(vars(module).get(SPECULATES, True) for module in model.modules())
    _undo(model)
    try:
        model.set_use_kernels(*args, **kwargs)
    finally:
        accelerate(model, speculate=speculate)
