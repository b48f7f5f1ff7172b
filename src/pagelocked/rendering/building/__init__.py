"""The MkDocs build, and the folder and server that its site ends up in."""
