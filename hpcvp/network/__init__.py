"""The networks: their inputs, architectures, training (TensorFlow, Horovod) and inference (ONNX Runtime)."""
