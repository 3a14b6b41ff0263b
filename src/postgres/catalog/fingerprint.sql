-- Changes whenever read.sql would give something new, but not for TRUNCATE or for ordinary temporary tables.
-- A row that is written gets a new xmin, and age() is the cheapest way to turn that into a number.
-- OIDs below 16384 are built in. 2078 and 288x are set_config and the advisory locks.
WITH relations AS MATERIALIZED (
    SELECT sum(hashnameextended(
            relname, (oid::int8 * 4096 + relnatts * 2 + (relpersistence = 'u')::int) # (relnamespace::int8 << 31)
        )) FILTER (WHERE relpersistence <> 't') AS hash,
        array_agg(oid) FILTER (WHERE relpersistence = 't') AS temporary,
        array_agg(reltype) FILTER (WHERE relkind = 'c') AS composite
    FROM pg_class WHERE relkind <> 'i' AND relkind <> 't' AND relkind <> 'I'
), versions (xid) AS (
    SELECT xmin FROM pg_proc WHERE oid >= 16384
    UNION ALL SELECT xmin FROM pg_trigger WHERE tgfoid >= 16384 OR tgqual IS NOT NULL
    UNION ALL SELECT xmin FROM pg_rewrite WHERE oid >= 16384
    UNION ALL SELECT xmin FROM pg_namespace
        WHERE nspname IN ('public', 'auth', 'realtime', 'storage') OR to_regrole(quote_ident(nspname)) IS NOT NULL
    UNION ALL SELECT xmin FROM pg_policy
    UNION ALL SELECT xmin FROM pg_event_trigger
    UNION ALL SELECT xmin FROM pg_statistic_ext
    UNION ALL SELECT xmin FROM pg_operator WHERE oid >= 16384
    UNION ALL SELECT xmin FROM pg_cast WHERE oid >= 16384
    UNION ALL SELECT xmin FROM pg_amproc WHERE oid >= 16384
    UNION ALL SELECT xmin FROM pg_amop WHERE oid >= 16384
    UNION ALL SELECT unnest(xmin || ARRAY(
        -- The columns that have this type. pg_attribute is too large to scan.
        SELECT xmin FROM pg_depend WHERE refclassid = 1247 AND refobjid = ANY (ARRAY[id, typarray]) AND classid = 1259
    )) FROM (
        SELECT xmin, oid, typarray FROM pg_type WHERE typtype <> 'c' AND (typcategory <> 'A' OR typtype = 'd')
        UNION ALL SELECT xmin, oid, typarray FROM pg_type WHERE oid = ANY ((SELECT composite FROM relations)::oid[])
    ) AS types (xmin, id, typarray) WHERE id::int8 >= 16384
    UNION ALL SELECT xmin FROM (
        SELECT xmin, adrelid, adbin::text FROM pg_attrdef
        UNION ALL SELECT xmin, conrelid, conbin::text FROM pg_constraint WHERE contype = 'c' OR contype = 'f'
        UNION ALL SELECT xmin, indrelid, concat(indexprs, indpred) FROM pg_index
            WHERE indexprs IS NOT NULL OR indpred IS NOT NULL
        UNION ALL SELECT xmin, inhrelid, NULL FROM pg_inherits
    ) AS parts (xmin, relation, tree)
    WHERE relation NOT IN (SELECT unnest(temporary) FROM relations) OR tree ~ 'funcid ([0-9]{5}|2078 |288. )'
)
SELECT concat_ws(' ', (SELECT hash FROM relations), count(*), (sum(age(xid)) - count(*) * age('3'::xid)) & 4294967295)
FROM versions
