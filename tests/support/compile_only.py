"""Importing this turns every Triton launch into a compilation for an H100, with the arguments that it was given."""

import types

import triton
from triton.backends.compiler import GPUTarget

triton.runtime.driver.set_active(
    types.SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
)


def compile_only(kernel, grid):
    def launch(*arguments, **constants):
        code = kernel.run(*arguments, grid=grid, warmup=True, **constants).asm
        print(kernel.__name__, ".target sm_90" in code["ptx"], code["cubin"][:4] == b"\x7fELF")

    return launch


triton.JITFunction.__getitem__ = compile_only
