"""Any torch network, on tables or on datasets that are read in batches."""
