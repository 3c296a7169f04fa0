"""The error that stops start-up or the loading of a model."""


class StartupError(Exception):
    """The operator sees this message without a traceback, so it must name cause and remedy."""
