"""Files, bags and tables, alike in a folder and on S3."""
