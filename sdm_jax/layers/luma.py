"""Defines a pixel's brightness, for the backbones and the PyTorch export alike."""

LUMA = (0.299, 0.587, 0.114)  # ITU-R BT.601's weights of red, green and blue
LUMA_MEAN, LUMA_STD = 0.45, 0.225  # They standardise a brightness that runs from 0 to 1.
