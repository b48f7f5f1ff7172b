"""What authors wrote: pages, scripts, snippets and GPU tests, with their fingerprints."""
