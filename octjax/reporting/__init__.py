"""The HTML report, its figures and tables, drawn from the files of runs alone."""
