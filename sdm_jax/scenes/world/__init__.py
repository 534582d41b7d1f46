"""Renders natural scenes (rooms, streets and fields) as people film them, with exact motion."""
