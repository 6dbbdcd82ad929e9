"""One ml_collections file a preset. Each has `get_config(size)`."""
