"""Reading a user's lesion predictions, masks and tables of cases."""
