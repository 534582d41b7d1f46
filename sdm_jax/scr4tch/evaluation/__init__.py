"""What `sdm probe` measures of a Scr4tch run. True poses and masks are read only here."""
