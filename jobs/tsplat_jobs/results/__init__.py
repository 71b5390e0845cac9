"""Aggregates and compares the catalog's results, and builds the tables and plots that studies and the report show.

`queries` holds the SQL, `model_results` loads one model's rows, `comparison` groups them, `means` averages
them over targets, and `outputs` defines tables and plots.
"""
