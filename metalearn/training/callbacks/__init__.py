"""The callbacks that ``Trainer`` adds by itself."""
