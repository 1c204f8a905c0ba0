"""The errors of a study."""

from sb3_a2c_variants.common.errors import SettingsError

#: Something is wrong with a study, a preset or a results folder. The message names the cause and the remedy.
StudyError = SettingsError


class WorkerLostError(RuntimeError):
    """The process or the machine that was making a run died."""
