"""Compiles every kernel that real sizes launch, with no GPU, and prints what each build uses.

Run as `python -m tests.ops.build_kernels 80`, outside the interpreter.
"""

import json
import sys

import torch
from triton.runtime.jit import JITFunction

import sentiwsp_kernels as ops
from benchmarks.builds import build, distinct
from benchmarks.on_meta import TritonOnMeta
from engine.checks.cases import CASES, evaluate, place
from sentiwsp_kernels import layer_norm
from sentiwsp_kernels.adamw import adamw_step
from sentiwsp_kernels.dropout import drop
from sentiwsp_kernels.embedding import add_rows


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
    # The trainer's vectors are fp32.
    ops.info_nce(x[:64].float(), x[:64].float(), return_predictions=True)[0].backward()
    for rows in (64, 512, 2048):
        q, ids = floats(rows, 768), whole(rows)
        ops.info_nce(q, q, positive_ids=ids).backward()
    ops.info_nce(q[:32], q[:32], floats(32, 70_000, 768)).backward()
    table = whole(30522, 768, dtype=torch.float32)
    add_rows(table, whole(tokens), table[:tokens], 0)
    bias = floats(30522, dtype=torch.float32)
    ops.mlm_loss_and_sample(
        floats(896, 768), floats(30522, 768), bias, whole(896), return_predictions=True
    )[0].backward()
    for sequences, dim, p in [(128, 64, 0.1), (28, 64, 0.1), (128, 32, 0.1), (28, 64, 0.0)]:
        qkv = floats(tokens, 3, 12, dim)
        ops.varlen_attention(qkv, whole(sequences + 1), dropout=p).sum().backward()
    qkv, angles = floats(tokens, 3, 12, 64), whole(tokens, 2, 32, dtype=torch.float32)
    for sequences in (128, 4):  # These and the next three lines are ModernBERT's.
        ops.varlen_attention(qkv, whole(sequences + 1), window=64).sum().backward()
    ops.rotary_embedding(qkv, angles).sum().backward()
    residual = floats(*x.shape, dtype=torch.float32)
    sum(ops.dropout_add_layer_norm(x, residual, vector, None, prenorm=True)).sum().backward()
    stats = whole(2, tokens, dtype=torch.float32)
    layer_norm.forward(
        residual, None, None, vector, None, whole(tokens), x, residual, stats, 0, 0.1, 1e-5, True
    )
    drop(x, whole(tokens), x, 0, 0.1)
    flat = whole(4096, dtype=torch.float32)
    adamw_step((flat,) * 4, whole(4096, dtype=dtype), flat[:4], lr_scale=1.0, decay=0.01, eps=1e-6)


if __name__ == "__main__":
    assert isinstance(ops.rtd._forward_kernel, JITFunction), "unset TRITON_INTERPRET"
    architecture = int(sys.argv[1])
    for dtype in sys.argv[2:]:
        with TritonOnMeta(architecture) as recorded:
            exercise(getattr(torch, dtype), everything=dtype == "bfloat16")
        for launch in distinct(recorded.launches):
            print(json.dumps(build(launch, architecture) | {"dtype": dtype}), flush=True)
