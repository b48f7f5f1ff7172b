"""What machines measured: the record's shape, its file, and the figures in it."""
