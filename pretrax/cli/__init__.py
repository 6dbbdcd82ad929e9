"""The command line. Each command parses, calls the Python API and prints."""
