"""Fits a linear probe to a user's own labels of whole videos, and applies it to others."""
