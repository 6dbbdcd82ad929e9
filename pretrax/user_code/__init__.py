"""Users' Python files: their dependencies, their import, and the permission to execute them."""
