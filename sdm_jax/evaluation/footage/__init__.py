"""`sdm evaluate`: scores a model's table of motion on videos whose motion is known."""
