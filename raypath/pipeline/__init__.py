"""The commands. Only this package imports Ray or MLflow."""
