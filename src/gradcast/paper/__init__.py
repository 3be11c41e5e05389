"""The experiment of Ye et al. 2022 on any log: Tables 1 to 4 and Figure 3."""

from gradcast.paper.experiment import experiment
from gradcast.paper.tables import format_markdown

__all__ = ["experiment", "format_markdown"]
