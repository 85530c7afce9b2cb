"""Files, tables, splits, sample order and fingerprints."""
