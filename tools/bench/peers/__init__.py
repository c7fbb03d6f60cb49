"""What users would pick instead of casfs. Each module times `import torch` on an empty node, from pull to exit."""
