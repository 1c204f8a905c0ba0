"""A results folder, as its user sees it."""

from pathlib import Path

from sb3_a2c_variants.study.report.analysis import Analysis


class Results(Analysis):
    """The runs of the study that was last run in a folder, as pandas DataFrames.

    :param folder: The results folder.
    :param index: The content of its study.json, from a caller that has just written it.
    """

    def report(self) -> Path:
        """Write report.html, with its figures as PDF and its tables as CSV and LaTeX. Return the page's path."""
        from sb3_a2c_variants.study.report.page import write_report  # Matplotlib is slow to import.

        return write_report(self)
