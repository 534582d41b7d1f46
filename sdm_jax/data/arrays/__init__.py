"""Reads features that users extracted themselves, and checks them against the backbone."""
