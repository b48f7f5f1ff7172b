"""The chooser's model, and how its predictions fared."""
