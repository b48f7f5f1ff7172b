"""What the records say of the pages' claims, and what is stale."""
