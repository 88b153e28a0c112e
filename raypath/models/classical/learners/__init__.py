"""The classical learners, each as a pair of functions that fit and score."""
