"""Writing profiles, and handing them on from one build to the next."""
