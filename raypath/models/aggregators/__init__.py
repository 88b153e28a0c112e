"""Networks that summarise a bag of instances."""
