"""Tables, figures and an HTML page from runs and studies."""

from fedcv.report.build import write_report

__all__ = ["write_report"]
