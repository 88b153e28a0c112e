"""Reads and writes files, bags and tables, in the same way on a disk and on S3."""
