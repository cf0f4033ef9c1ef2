"""The ops' CPU kernels, in Numba. Each makes one pass over memory, and computes in fp32.

`vectors.py` gives Numba SIMD values, and `launching.py` runs a kernel on PyTorch's threads. Every
other file here has the kernels of the op whose file one level up has the same name and the formula.
"""
