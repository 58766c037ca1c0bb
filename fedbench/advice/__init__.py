"""Whether one hospital should train alone, join the public prostate cohorts, or use a model that others made."""
