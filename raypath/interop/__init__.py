"""The files of TRIDENT, STAMP, CLAM and QuPath."""
