"""Holds one fused step against the model's own code, on the device that it is on."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...runtime import paths
from .decoder import UnfusableError
from .fused import FusedWay
from .kept import Kept

_EARLIER = 5  # tokens in the cache
_JITTERED = 3  # copies of the input, each off by one rounding, which show how far rounding moves this model's logits
_ATTEMPTS = 4
_MARGIN = 4  # times as far as the furthest of those


class _WideAttention(TorchFunctionMode):
    """In fp32, torch does not take cuDNN's attention, which would spend a second on planning."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.nn.functional.scaled_dot_product_attention:
            return func(*args, **kwargs or {})
        return func(*(each.float() for each in args[:3]), *args[3:], **kwargs or {}).to(args[0].dtype)


def refute(way: FusedWay, forward: Callable[..., Any], cache_name: str) -> str | None:
    """How the fused step differs from `forward`, which runs the model's own layers; None if only by rounding.

    One rounding may send a token to other experts. So a model with experts differs only if several tokens do.
    """
    for attempt in range(_ATTEMPTS if way.decoder.mixtures else 1):
        if (fault := _refute_on_a_token(way, forward, cache_name, attempt)) is None:
            break
    return fault


@torch.no_grad()
@paths.trial()
def _refute_on_a_token(way: FusedWay, forward: Callable[..., Any], cache_name: str, attempt: int) -> str | None:
    from transformers import DynamicCache

    decoder = way.decoder
    device, dtype, attentions = decoder.device, decoder.dtype, decoder.attentions
    generator, eps = torch.Generator().manual_seed(attempt), torch.finfo(dtype).eps

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

    def cache_of(batch: int) -> Any:
        cache = DynamicCache(config=decoder.config)
        for block, (keys, values) in zip(attentions, states, strict=True):
            cache.update(keys.expand(batch, -1, -1, -1), values.expand(batch, -1, -1, -1), block.layer)
        for delta, (inputs, state) in zip(decoder.deltas, recurrent, strict=True):
            cache.update_conv_state(inputs.expand(batch, -1, -1), delta.layer)
            cache.update_recurrent_state(state.expand(batch, -1, -1, -1).contiguous(), delta.layer)
        return cache

    states = [random(2, 1, block.kv_heads, _EARLIER, block.head_dim).to(dtype).to(device) for block in attentions]
    # The layers share their states, which are large.
    shared = functools.cache(lambda shapes: (random(*shapes[0]).to(dtype).to(device), random(*shapes[1]).to(device)))
    recurrent = [shared(delta.state_shapes(1)) for delta in decoder.deltas]
    vocabulary, width = decoder.embedding.weight.shape
    first = vocabulary // 3 + attempt
    token = torch.tensor([[min(set(range(first, first + 4)) - set(decoder.stand_ins))]], device=device)
    position = torch.tensor([[_EARLIER]], device=device)
    jitter = 1 + eps * random(1 + _JITTERED, 1, width)
    jitter[0] = 1
    # The comparisons are on the CPU, since each kind of kernel that torch loads onto a GPU takes milliseconds.
    embeddings = (decoder.embedding(token).cpu() * jitter).to(dtype).to(device)
    try:
        with _WideAttention():
            arguments = {"inputs_embeds": embeddings, "position_ids": position, cache_name: cache_of(len(embeddings))}
            if decoder.layer_inputs is not None:
                arguments["per_layer_inputs"] = decoder.layer_inputs.embed(token.expand(len(embeddings), 1))
            expected = forward(**arguments, use_cache=True, return_dict=True).logits[:, 0].cpu().double()
        arguments = {"input_ids": token, "position_ids": position, cache_name: cache_of(1)}
        stretch = way.stretch(arguments | {"use_cache": True, "return_dict": True}, kept := Kept(device), 1)
        if stretch is None:
            raise UnfusableError("its cache or its config's outputs are not those that a fused step knows")
        ours = stretch.replayer(kept, 1, expected.shape[1])(token)[0].cpu().double()
    except UnfusableError:
        raise
    except torch.OutOfMemoryError:
        raise UnfusableError("there was no memory for a trial step; the next call tries again") from None
    except Exception as error:
        return f"a trial step raised {type(error).__name__}: {error}"
    if not expected.isfinite().all():
        return None  # such weights can show nothing
    size, apart = expected[0].norm(), (ours - expected[0]).norm()
    if apart <= _MARGIN * ((expected[1:] - expected[0]).norm(dim=1).max() + eps * size):
        return None
    return f"in a trial step, its logits on our kernels were {apart / size:.0%} away from those of its own code"
