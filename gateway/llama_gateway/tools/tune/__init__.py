"""Find the best engine settings for one machine and its traffic, by measuring."""
