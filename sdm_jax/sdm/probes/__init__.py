"""The probes and readouts that travel with a trained model, and their files."""
