"""Fetching before a container asks: profiles, weights, scans and warming."""
