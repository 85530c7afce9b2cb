"""Work that the trials of a sweep would repeat, done once: decoding batches, and running frozen modules."""
