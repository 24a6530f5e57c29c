"""Evaluates the tree ensemble in model.onnx, with a compiled kernel or with ONNX Runtime."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
