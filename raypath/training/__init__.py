"""The training loop, with its loaders and augmentation."""
