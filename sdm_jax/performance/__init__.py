"""Benchmarks, profiles and plans training, and holds the PyTorch models that SDM is compared to."""
