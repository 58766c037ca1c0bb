"""Models, and how one silo trains them."""
