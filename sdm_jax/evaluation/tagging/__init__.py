"""`sdm evaluate --tags`: scores shot tags on clips whose motion is known, beside optical flow."""
