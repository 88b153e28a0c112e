"""Networks over bags: an aggregator for each input, a fusion and a head."""
