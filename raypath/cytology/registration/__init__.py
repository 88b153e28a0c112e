"""Global alignment of two images of one specimen, whatever their modalities. The entry points are in `rigid`.

A pose is a 3×3 matrix from the smaller image's original pixels to the larger image's. A scale is the number of the
larger image's pixels per pixel of the smaller. An image's side is the square root of its area.
"""
