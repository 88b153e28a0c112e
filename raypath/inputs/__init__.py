"""The input kinds: how each checks its files and turns them into bags."""
