"""Ray-cast scenes whose camera and object motion is known exactly."""
