"""Export to Transformers and import from it, and the portable bundle. None needs PyTorch."""
