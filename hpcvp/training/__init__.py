"""Batches, labels, architectures and the Horovod loop. Only here are TensorFlow and Horovod imported."""
