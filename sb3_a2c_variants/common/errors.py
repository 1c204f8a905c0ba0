"""The errors for a NaN or an infinity. Scripts written for stock catch ``ValueError``, so they are that too."""


class NotFiniteError(FloatingPointError, ValueError):
    """A number that is NaN or infinite."""


class EnvironmentFault(NotFiniteError):
    """It came from the environment, or was given to ``predict``: no setting of the algorithm would mend it."""


class Divergence(NotFiniteError):
    """It came from the policy or its gradient."""
