"""Images on this node: opening them, reading their files through the tiers, and fetching ahead."""
