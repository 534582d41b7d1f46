"""The HTML report of a probed SDM run."""
