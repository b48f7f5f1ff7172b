"""`doctor` and `compare`: what records say about machines. Imports neither numba nor MkDocs."""
