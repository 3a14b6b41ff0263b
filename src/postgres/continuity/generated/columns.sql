-- The columns of the relation `target`, in order. A sequence is described as a table whose columns draw from it.
-- This runs under the client's search path, so every name is qualified, and the caller qualifies the one operator.
SELECT attname, attrelid, atttypid, pg_catalog.format_type(atttypid, atttypmod),
    -- The default, if riprap may supply a value in its place.
    CASE
        WHEN relkind = 'S' THEN pg_catalog.format('pg_catalog.nextval(%L)', seqrelid)
        WHEN NOT (relkind = ANY ('{r,p}') AND attgenerated = '') THEN NULL
        WHEN NOT pg_catalog.has_column_privilege(attrelid, attnum, 'INSERT') THEN NULL
        WHEN EXISTS (SELECT FROM pg_catalog.pg_rewrite WHERE ev_class = attrelid AND ev_type = '3') THEN NULL
        WHEN NOT attidentity = '' THEN pg_catalog.format('pg_catalog.nextval(%L)', seqrelid)
        -- Built-in functions leave no dependency, so this finds a user's function that is named like one.
        WHEN EXISTS (
            SELECT FROM pg_catalog.pg_depend AS call
            WHERE call.classid = owner.class AND call.objid = owner.oid
                AND call.refclassid = 'pg_catalog.pg_proc'::pg_catalog.regclass::pg_catalog.oid
                AND NOT EXISTS (
                    SELECT FROM pg_catalog.pg_depend AS member, pg_catalog.pg_extension
                    WHERE member.classid = call.refclassid AND member.objid = call.refobjid AND member.deptype = 'e'
                        AND member.refobjid = pg_extension.oid AND extname = ANY ('{pgcrypto,uuid-ossp}')
                )
        ) THEN NULL
        ELSE COALESCE(pg_catalog.pg_get_expr(adbin, adrelid), pg_catalog.pg_get_expr(typdefaultbin, 0))
    END,
    -- A deferred index would report a duplicate at the commit, to the client.
    EXISTS (
        SELECT FROM pg_catalog.pg_index
        WHERE indrelid = attrelid AND indisunique AND indisvalid AND indimmediate AND indpred IS NULL
            AND indnkeyatts = 1 AND indkey[0] = attnum
    )
    -- No index covers the values that another table draws from the same sequence.
    AND NOT EXISTS (
        SELECT FROM pg_catalog.pg_depend AS draw, pg_catalog.pg_attrdef AS other
        WHERE draw.refclassid = pg_class.tableoid AND draw.refobjid = seqrelid
            AND draw.classid = other.tableoid AND draw.objid = other.oid
            AND NOT (COALESCE(pg_catalog.pg_partition_root(other.adrelid)::pg_catalog.oid, other.adrelid)
                = COALESCE(pg_catalog.pg_partition_root(attrelid)::pg_catalog.oid, attrelid))
    ),
    (SELECT oid FROM pg_catalog.pg_database WHERE datname = pg_catalog.current_database()),
    seqrelid, seqincrement, seqcache, pg_catalog.has_sequence_privilege(seqrelid, 'USAGE, UPDATE'),
    (SELECT relpersistence = 'p' FROM pg_catalog.pg_class WHERE oid = seqrelid)
FROM target
JOIN pg_catalog.pg_class ON pg_class.oid = target.oid
JOIN pg_catalog.pg_attribute AS attribute ON attrelid = pg_class.oid AND pg_catalog.int2gt(attnum, '0') AND NOT attisdropped
JOIN pg_catalog.pg_type ON pg_type.oid = atttypid
LEFT JOIN pg_catalog.pg_attrdef ON adrelid = attrelid AND adnum = attnum
-- A column without a default has that of its domain.
CROSS JOIN LATERAL (
    SELECT COALESCE(pg_attrdef.tableoid, pg_type.tableoid), COALESCE(pg_attrdef.oid, pg_type.oid)
) AS owner (class, oid)
LEFT JOIN LATERAL (
    SELECT pg_sequence.* FROM (
        SELECT attrelid WHERE relkind = 'S'
        UNION ALL SELECT refobjid FROM pg_catalog.pg_depend
            WHERE attidentity = '' AND classid = owner.class AND objid = owner.oid AND refclassid = pg_class.tableoid
        -- The identity of a partition draws from the sequence of an ancestor.
        UNION ALL SELECT objid FROM pg_catalog.pg_depend, pg_catalog.pg_attribute AS identity
            WHERE NOT attribute.attidentity = '' AND identity.attname = attribute.attname
                AND identity.attrelid = ANY (ARRAY[pg_class.oid, pg_catalog.pg_partition_root(pg_class.oid)::pg_catalog.oid])
                AND classid = pg_class.tableoid AND refclassid = pg_class.tableoid AND deptype = 'i'
                AND refobjid = identity.attrelid AND refobjsubid = identity.attnum
    ) AS used (oid)
    -- No draw shows whether a sequence that cycles is before a value or past it.
    JOIN pg_catalog.pg_sequence ON seqrelid = used.oid AND NOT seqcycle
    LIMIT 1
) AS sequence ON true
ORDER BY attnum
