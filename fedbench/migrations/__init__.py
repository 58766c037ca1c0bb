"""All code that knows a stored format of an earlier release. A file has the migration of one format."""
