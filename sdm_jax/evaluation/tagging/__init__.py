"""`sdm evaluate --stills`: scores shot tags on clips whose motion is known, beside optical flow."""
