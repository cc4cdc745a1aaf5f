"""Export of a checkpoint to a verified bundle, and of a bundle to a TensorRT engine or a Triton repository."""
