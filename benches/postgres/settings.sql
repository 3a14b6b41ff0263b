-- Select-only, by clients that each name themselves once. Another's name divides by zero.
\if :fresh
SET application_name = 'client :client_id';
\set fresh 0
\endif
\set aid random(1, 100000 * :scale)
SELECT abalance / CAST(current_setting('application_name') = 'client :client_id' AS int)
FROM pgbench_accounts WHERE aid = :aid;
