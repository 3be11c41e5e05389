"""Export a `Learner` as an ONNX model that takes raw column values."""

from gradcast.errors import require_extra

with require_extra("export", "export"):
    from gradcast.export.model import to_onnx, write_onnx

__all__ = ["to_onnx", "write_onnx"]
