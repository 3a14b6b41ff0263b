"""pgbench direct, through PgBouncer and through riprap."""
