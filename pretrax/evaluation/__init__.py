"""Using a trained model. Everything here reads only the run folder."""
