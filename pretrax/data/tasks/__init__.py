"""Labelled files: from a folder of tables to items of one kind."""
