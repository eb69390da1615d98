"""The actor loop, evaluation and masked sampling."""
