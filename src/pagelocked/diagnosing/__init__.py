"""`doctor` and `compare`: what records say about machines."""
