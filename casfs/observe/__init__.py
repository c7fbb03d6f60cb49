"""What operators see: the stats document and the ways to show it."""
