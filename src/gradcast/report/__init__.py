"""Render a backtest's summary as one self-contained HTML page."""

from gradcast.report.page import render_report, render_report_frame

__all__ = ["render_report", "render_report_frame"]
