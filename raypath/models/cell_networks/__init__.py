"""Networks that classify one cell from its brightfield and fluorescence images."""
