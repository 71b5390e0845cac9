"""Renders the tables and plots of `results` and `studies` as HTML, SVG, PDF, CSV and LaTeX."""
