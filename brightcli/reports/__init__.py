"""Results as typed records, JSON, text, tables, figures and the batch page."""
