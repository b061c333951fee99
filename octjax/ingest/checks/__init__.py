"""What may be wrong with a cohort: the errors of single rows, warnings on the whole, and its summary."""
