"""The probes and readouts that are kept with a trained model, and their files."""
