"""Makes scenes whose true motion is known: ray-cast ones, natural ones, and Kubric's."""
