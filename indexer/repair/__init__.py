"""Finding damage in a store, and pointing images at intact copies."""
