"""Classical learners. Each fits to plain arrays, so that a saved one needs no pickle."""
