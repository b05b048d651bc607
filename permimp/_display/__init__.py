"""Tables and charts of a finished result."""

from permimp._display.charts import draw, draw_comparison
from permimp._display.ranking import Ranking
from permimp._display.tables import as_html, as_text

__all__ = ["Ranking", "as_html", "as_text", "draw", "draw_comparison"]
