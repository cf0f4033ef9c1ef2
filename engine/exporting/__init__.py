"""Turns a classifier into an ONNX folder. `inference/onnx_model.py` runs the result."""
