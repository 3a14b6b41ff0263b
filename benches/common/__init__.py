"""What every row is made of: contenders, goals, a meter and its gauges."""
