"""The ops' CPU kernels, in Numba. Each makes one pass over memory, and computes in fp32.

`vectors.py` gives Numba SIMD values, `memory.py` loads and stores them, and `launching.py` runs a
kernel on PyTorch's threads. An op's formula is in the file of its name one level up.
"""
