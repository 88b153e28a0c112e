"""Global alignment of two images of one specimen, whatever their modalities."""
