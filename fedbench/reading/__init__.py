"""Reading tables as people keep them, and applying a schema to one, with an account of every row."""
