"""`torch.compile` is used only on a GPU, and with the number of tokens left free, so that it runs once."""

import contextlib
import functools
import importlib.util
import os
import shutil
import subprocess
import sysconfig
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from minirl.utils.errors import UserError
from minirl.utils.private_torch import avoid_recompiling, maybe_mark_dynamic

_Function = TypeVar("_Function", bound=Callable[..., Any])
# A kernel's launch is much of its time in a decode step. With these, RoPE turns the queries and the keys in one kernel.
DECODING_OPTIONS: dict[str, Any] = {"combo_kernels": True, "combo_kernels_pointwise_only": True}


def compiles_on(device: torch.device) -> bool:
    return device.type == "cuda"


def require_c_compiler() -> None:
    """Refuse a machine on which Triton cannot build its kernels' launchers, which would show only in the first step."""
    otherwise = "Or give --system.attention portable, which compiles nothing and is slower."
    named = os.environ.get("CC")
    if not (compiler := shutil.which(named or shutil.which("gcc") or "clang")):
        remedy = f"CC is {named}, which is not found. Name another there" if named else "Install gcc, or name one in CC"
        raise UserError(f"The fast path needs a C compiler for Triton. {remedy}. {otherwise}")
    command = [compiler, "-E", "-xc", "-", f"-I{sysconfig.get_path('include', 'posix_prefix')}"]
    if subprocess.run(command, input=b"#include <Python.h>", capture_output=True).returncode:
        raise UserError(
            f"The fast path needs Python's C headers for Triton, and {compiler} cannot read Python.h. "
            f"Install them: on Debian and Ubuntu they are python3-dev. {otherwise}"
        )


@contextlib.contextmanager
def portable_kernels() -> Iterator[None]:
    """Inside, a GPU runs neither flash attention nor compiled code. Both need an A100 or newer."""
    with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]), torch.compiler.set_stance("force_eager"):
        yield


@contextlib.contextmanager
def on_kernel_compiled(callback: Callable[[], None]) -> Iterator[None]:
    """Inside, call `callback` whenever Triton has compiled a kernel, or has read one from its cache."""
    if not importlib.util.find_spec("triton"):  # it comes only with torch's CUDA builds
        yield
        return
    compilation = importlib.import_module("triton").knobs.compilation
    previous, compilation.listener = compilation.listener, lambda **_: callback()
    try:
        yield
    finally:
        compilation.listener = previous


def compile_layers(layers: nn.ModuleList, device: torch.device, options: dict[str, Any] | None = None) -> None:
    """Compile the layers. Equal ones share a graph. Only `forward` is wrapped, which leaves FSDP2's hooks outside."""
    if compiles_on(device):
        avoid_recompiling()
        for layer in layers:
            layer.forward = torch.compile(layer.forward, dynamic=True, options=options)


def compiled_by_rows(function: _Function) -> _Function:
    """Compile a function whose tensor arguments vary only in their number of rows.

    The other sizes stay fixed, which lets a pass over the vocabulary use wide loads.
    """
    compiled = functools.cache(lambda: torch.compile(function, dynamic=False))

    @functools.wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
        if not compiles_on(tensors[0].device):
            return function(*arguments, **options)
        for tensor in tensors:
            maybe_mark_dynamic(tensor, 0)
        return compiled()(*arguments, **options)

    return cast(_Function, call)
