"""Everything that fits, predicts, saves and loads."""
