"""The final model of a table study, fitted on all rows, and the sums from which its report is made."""
