"""Compiles a Triton kernel for a GPU that is not here, and reads what the build uses."""

from __future__ import annotations

import re
import subprocess
import tempfile
from typing import Any

import torch

from .on_meta import Launch, kernel_name

# A multiprocessor's shared memory, from the CUDA C++ Programming Guide. Each has 65,536 registers,
# and holds up to 64 warps in up to 32 programs.
SHARED_MEMORY = {80: 164 * 1024, 90: 228 * 1024}
_RESERVED = 1024  # Shared memory that CUDA keeps for each program.
_POINTERS = {
    torch.bfloat16: "*bf16",
    torch.float16: "*fp16",
    torch.float32: "*fp32",
    torch.int32: "*i32",
    torch.int64: "*i64",
    torch.bool: "*u1",
}


def occupancy(registers: int, shared: int, warps: int, architecture: int) -> float:
    """The share of a multiprocessor's warps that such programs can fill."""
    by_registers = 4 * (16_384 // (32 * -(-registers // 8) * 8)) // warps  # In four register files.
    by_memory = SHARED_MEMORY[architecture] // (shared + _RESERVED)
    return min(by_registers, by_memory, 32, 64 // warps) * warps / 64


def variant(launch: Launch) -> tuple[dict[str, str], dict[str, Any], dict[Any, Any]]:
    """The types, the constants and the alignments that Triton would build this launch for."""
    kernel, args, options = launch
    values = dict(zip(kernel.arg_names, args, strict=False)) | options
    signature, constants, aligned = {}, {}, {}
    for index, parameter in enumerate(kernel.params):
        name, value = parameter.name, values[parameter.name]
        is_tensor = torch.is_tensor(value)
        if parameter.is_constexpr or value is None or (type(value) is int and value == 1):
            signature[name], constants[name] = "constexpr", value
            continue
        signature[name] = (
            _POINTERS[value.dtype] if is_tensor else {int: "i32", float: "fp32"}[type(value)]
        )
        if is_tensor or (type(value) is int and value % 16 == 0):
            aligned[(index,)] = [["tt.divisibility", 16]]
    return signature, constants, aligned


def distinct(launches: list[Launch]) -> list[Launch]:
    return list(
        {(each.kernel, str((variant(each), each.options))): each for each in launches}.values()
    )


def build(launch: Launch, architecture: int) -> dict[str, Any]:
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    tuning = {k: v for k, v in launch.options.items() if k.startswith(("num_", "maxnreg"))}
    built = triton.compile(
        ASTSource(launch.kernel, *variant(launch)),
        target=GPUTarget("cuda", architecture, 32),
        options=tuning | {"enable_fp_fusion": True},
    )
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(built.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name]
        printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    usage = {name: int(count) for name, count in re.findall(r"(REG|STACK):(\d+)", printed)}
    shared, warps = built.metadata.shared, built.metadata.num_warps
    return {
        "kernel": kernel_name(launch.kernel),
        "options": launch.options,
        "shared": shared,
        "registers": usage["REG"],
        "spilled": usage["STACK"],
        "occupancy": occupancy(usage["REG"], shared, warps, architecture),
        "multiplies": "tt.dot" in built.asm["ttir"],
        "tensor_cores": "mma" in built.asm["ptx"],
        # Reads, barriers, writes and atomic sums of global memory, in the order of the code.
        "memory": re.findall(
            r"\b(ld.global|bar(?:rier)?.sync|st.global|atom\.|red\.)", built.asm["ptx"]
        ),
    }
