"""Tables, figures and an HTML page from runs and studies."""

from fedcv.report.build import write_report
from fedcv.report.frame import load_study

__all__ = ["load_study", "write_report"]
