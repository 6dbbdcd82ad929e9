"""The step, the loop around it, and the run folder that it writes."""
