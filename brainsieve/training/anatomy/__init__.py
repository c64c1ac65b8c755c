"""Trains the model behind `brainsieve.anatomy`. It needs the `train` extra."""
