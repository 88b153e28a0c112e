"""Reads tables as users save them: text, workbooks and Parquet."""
