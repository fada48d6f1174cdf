"""Every use of torch's private names, so that a new torch breaks only this file.

Those that only inform the watchdog are optional: without them a run goes on, and a verdict says less.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, cast

import torch
import torch._dynamo
import torch._inductor.config
import torch.fx.experimental._config
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._dtensor_spec import TensorMeta

fused_adamw_, foreach_mul_ = torch._fused_adamw_, torch._foreach_mul_
mark_static, maybe_mark_dynamic = torch._dynamo.mark_static, torch._dynamo.maybe_mark_dynamic

torch._dynamo.config.recompile_limit = 32  # each model of a run can need its own graphs, with and without gradients


def flash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    window: int,
) -> Tensor:
    """Run FlashAttention 2 over packed sequences. Its causal mask lines up the last query with the last key.

    Above 0, `window` is the most keys that a query sees. The public `varlen_attn` has no grouped heads in torch 2.11.
    """
    bounds = {"window_size_left": window - 1, "window_size_right": 0} if window else {}
    return torch.ops.aten._flash_attention_forward(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, 0.0, True, False, **bounds
    )[0]


def avoid_recompiling() -> None:
    """Set the compiler so that a layer's graph serves any number of tokens."""
    torch.fx.experimental._config.use_duck_shape = False  # or two sizes that are equal by chance stay tied
    torch._dynamo.config.specialize_float = True
    # This fusion holds only from 4,096 tokens on, so the first shorter micro-batch would compile everything again.
    # Its non-strict mode has no such limit, but torch 2.11 then writes a wrong slice for Qwen3.5's layers.
    torch._inductor.config.triton.mix_order_reduction = False


def local(tensor: Tensor) -> Tensor:
    """Return this rank's rows of a sharded parameter or gradient, outside autograd."""
    return cast(DTensor, tensor)._local_tensor.detach()


def sharded_like(whole: Tensor, rows: Tensor) -> Tensor:
    """Return `rows`, of any width, dtype and device, as this rank's part of a tensor that is cut as `whole` is."""
    meta = torch.empty(len(whole), *rows.shape[1:], device="meta")
    spec = replace(cast(DTensor, whole)._spec, tensor_meta=TensorMeta(meta.shape, meta.stride(), rows.dtype))
    return DTensor(rows, spec, requires_grad=False)  # `from_local` would move it to the GPU


def sharded_zeros(parameter: Tensor) -> Tensor:
    """Return zeros that are sharded as the parameter is, without the cost of DTensor's dispatch."""
    return DTensor(torch.zeros_like(local(parameter)), cast(DTensor, parameter)._spec, requires_grad=False)


def set_all_gather_hooks(parameter: Tensor, before: Callable[..., Any], after: Callable[..., Any]) -> None:
    """Install FSDP2's all-gather extension, which it looks for on a parameter's local tensor."""
    vars(cast(DTensor, parameter)._local_tensor).update(fsdp_pre_all_gather=before, fsdp_post_all_gather=after)


def forget_process_groups(mesh: DeviceMesh) -> None:
    """Have a mesh let go of its groups, if it holds any. DTensor's caches keep the mesh itself for good."""
    getattr(mesh, "_pg_registry", {}).clear()


def collectives_issued(groups: Sequence[Any]) -> int:
    """Return how many collectives have been queued in these process groups, or 0 if torch does not say."""
    try:
        return sum(group._get_sequence_number_for_group() for group in groups)
    except AttributeError:
        return 0


@contextlib.contextmanager
def on_compiling(start: Callable[[Any], None], end: Callable[[Any], None]) -> Iterator[None]:
    """Inside, call `start` and `end` around each compilation, if torch tells of them."""
    with contextlib.suppress(AttributeError):
        torch._dynamo.callback_handler.register_end_callback(end)
        torch._dynamo.callback_handler.register_start_callback(start)
    try:
        yield
    finally:
        with contextlib.suppress(AttributeError, ValueError):  # torch.compiler.reset() removes them too
            torch._dynamo.callback_handler.remove_start_callback(start)
            torch._dynamo.callback_handler.remove_end_callback(end)
