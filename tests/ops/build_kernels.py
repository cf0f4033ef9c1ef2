"""Compiles every kernel that real sizes launch, with no GPU, and prints what each build uses.

Run as `python -m tests.ops.build_kernels 80`, outside the interpreter.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction

import sentiwsp_kernels as ops
from engine.checks.cases import CASES, evaluate, place
from sentiwsp_kernels import _backend
from sentiwsp_kernels.adamw import adamw_step
from sentiwsp_kernels.embedding import add_rows

from .on_meta import TritonOnMeta

POINTERS = {
    torch.bfloat16: "*bf16",
    torch.float16: "*fp16",
    torch.float32: "*fp32",
    torch.int32: "*i32",
    torch.int64: "*i64",
    torch.bool: "*u1",
}


def exercise(dtype, everything):
    def floats(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype, device="meta", requires_grad=True)

    def whole(*shape, dtype=torch.int32):
        return torch.empty(shape, dtype=dtype, device="meta")

    for case in CASES.values():  # An op needs a line below only for sizes that take another path.
        evaluate(case.run, place(case.make(64, 64), "meta", dtype))
    tokens, flags = 3584, whole(3584, dtype=torch.bool)
    for width in (128, 256, 768, 1024) if everything else (768,):
        x, vector = floats(tokens, width), floats(width, dtype=torch.float32)
        ops.rtd_loss(x, vector[None], vector[:1], flags, mask=flags).backward()
        ops.dropout_add_layer_norm(
            x, x, vector, vector, x_bias=vector, dropout=0.1
        ).sum().backward()
        ops.bias_gelu(x, vector).sum().backward()
        ops.info_nce(x[:64], x[:64]).backward()
    for rows in (64, 512, 2048):
        q, ids = floats(rows, 768), whole(rows)
        ops.info_nce(q, q, positive_ids=ids).backward()
    ops.info_nce(q[:32], q[:32], floats(32, 70_000, 768)).backward()
    table = whole(30522, 768, dtype=torch.float32)
    add_rows(table, whole(tokens), table[:tokens], 0)
    bias = floats(30522, dtype=torch.float32)
    ops.mlm_loss_and_sample(floats(896, 768), floats(30522, 768), bias, whole(896))[0].backward()
    for sequences, dim, p in [(128, 64, 0.1), (28, 64, 0.1), (128, 32, 0.1), (28, 64, 0.0)]:
        qkv = floats(tokens, 3, 12, dim)
        ops.varlen_attention(qkv, whole(sequences + 1), dropout=p).sum().backward()
    qkv, angles = floats(tokens, 3, 12, 64), whole(tokens, 2, 32, dtype=torch.float32)
    for sequences in (128, 4):  # These and the next three lines are ModernBERT's.
        ops.varlen_attention(qkv, whole(sequences + 1), window=64).sum().backward()
    ops.rotary_embedding(qkv, angles).sum().backward()
    residual = floats(*x.shape, dtype=torch.float32)
    sum(ops.dropout_add_layer_norm(x, residual, vector, None, prenorm=True)).sum().backward()
    flat = whole(4096, dtype=torch.float32)
    adamw_step((flat,) * 4, whole(4096, dtype=dtype), flat[:4], lr_scale=1.0, decay=0.01, eps=1e-6)


def build(kernel, args, options, architecture):
    values = dict(zip(kernel.arg_names, args, strict=False)) | options
    signature, constants, aligned = {}, {}, {}
    for index, parameter in enumerate(kernel.params):
        name, value = parameter.name, values[parameter.name]
        is_tensor = torch.is_tensor(value)
        if parameter.is_constexpr or value is None or (type(value) is int and value == 1):
            signature[name], constants[name] = "constexpr", value
            continue
        signature[name] = (
            POINTERS[value.dtype] if is_tensor else {int: "i32", float: "fp32"}[type(value)]
        )
        if is_tensor or (type(value) is int and value % 16 == 0):
            aligned[(index,)] = [["tt.divisibility", 16]]
    tuning = {k: v for k, v in options.items() if k.startswith(("num_", "maxnreg"))} | {
        "enable_fp_fusion": True
    }
    source = ASTSource(kernel, signature, constants, aligned)
    built = triton.compile(source, target=GPUTarget("cuda", architecture, 32), options=tuning)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(built.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return {
        "kernel": f"{kernel.fn.__module__.split('.')[-1]}.{kernel.fn.__name__}",
        "options": options,
        "shared": built.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "multiplies": "tt.dot" in built.asm["ttir"],
        "tensor_cores": "mma" in built.asm["ptx"],
        # Reads, barriers, writes and atomic sums of global memory, in the order of the code.
        "memory": re.findall(
            r"\b(ld.global|bar(?:rier)?.sync|st.global|atom\.|red\.)", built.asm["ptx"]
        ),
    }


if __name__ == "__main__":
    _backend.INTERPRETED = True  # Lets the Triton form be chosen with no CUDA device.
    assert isinstance(ops.rtd._forward_kernel, JITFunction), "unset TRITON_INTERPRET"
    for dtype in sys.argv[2:]:
        with TritonOnMeta() as recorded:
            exercise(getattr(torch, dtype), everything=dtype == "bfloat16")
        for launch in recorded.launches:
            print(json.dumps(build(*launch, int(sys.argv[1])) | {"dtype": dtype}), flush=True)
