"""Files for other runtimes. ONNX is an extra, so they lie outside the folder that is searched for models."""
