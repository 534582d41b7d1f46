"""Scenes that Kubric renders in Blender, and the folders that it writes."""
