"""Navigators as ONNX files. Only this package needs the extra `onnx`."""
