"""Natural scenes: rendered rooms, streets and fields, filmed as people film, with exact truth."""
