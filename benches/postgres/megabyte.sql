-- One megabyte, as 1,000 rows.
SELECT repeat('x', 1000) FROM generate_series(1, 1000);
