"""Loads trained detectors, and scores new answers with them."""
