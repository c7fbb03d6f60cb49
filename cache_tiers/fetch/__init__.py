"""Getting chunks from a store: which ranges to ask for, in which order, on how many connections."""
