"""Plans a study, prepares its inputs, fits and scores its models, and keeps its output folder."""
