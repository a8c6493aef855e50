"""`distfp8 bench` and `distfp8 tune`: measurements on the user's GPU."""
