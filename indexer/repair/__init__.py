"""Finding damage in a store, and pointing images at sound copies."""
