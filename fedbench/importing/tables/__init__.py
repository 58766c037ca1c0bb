"""A user's own federation: a folder with a file per site, or one table with a site column."""
