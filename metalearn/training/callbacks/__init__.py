"""The callbacks that ``Trainer`` adds by itself. They use the same interface as a user's."""
