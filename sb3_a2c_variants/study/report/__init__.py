"""From the records of runs to statistics, tables, figures and the page. Nothing here imports torch."""
