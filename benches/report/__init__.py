"""Results: kept in files, held against their goals, and shown as tables and a chart."""
