"""Writes a trained model as a Hugging Face-style folder, with a stand-alone PyTorch module."""
