"""What a page's template can call, and the pages that are written from records."""
