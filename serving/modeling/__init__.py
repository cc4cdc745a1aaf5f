"""Checkpoints in torch. These are the only text modules that import torch."""
