-- Rows of a kind, two OIDs, a name, some details and some code. Nothing is deparsed, since that takes table locks,
-- and nothing large is joined, since the client's planner settings apply. OIDs below 16384 are built in.
-- The database's own names come before any function's body. A row of names holds at most 256 KiB.
SELECT 'names', 0::oid, 0::oid, string_agg(proname, chr(1)) COLLATE "C", NULL::text, NULL::text COLLATE "C"
    FROM pg_proc WHERE oid >= 16384 GROUP BY oid::int8 / 4096
UNION ALL SELECT 'relation', oid, 0, relname, concat(relkind, relpersistence), NULL FROM pg_class
    WHERE relkind IN ('r', 'p', 'v', 'm', 'f', 'c', 'S') AND (oid >= 16384 OR relname = 'pg_settings')
UNION ALL SELECT 'type', oid, typrelid, typname, concat_ws(' ', typarray, typbasetype, typnamespace, CASE
        WHEN typnamespace = to_regnamespace('public') THEN 1
        WHEN typnamespace = ANY (ARRAY(SELECT oid FROM pg_namespace
            WHERE nspname IN ('auth', 'realtime', 'storage') AND starts_with(pg_get_userbyid(nspowner), 'supabase_'))) THEN 4
        WHEN typnamespace = ANY (ARRAY(SELECT oid FROM pg_namespace WHERE to_regrole(quote_ident(nspname)) IS NOT NULL)) THEN 2
        WHEN typnamespace = pg_my_temp_schema() OR pg_is_other_temp_schema(typnamespace) THEN 3
    END), typdefaultbin::text FROM pg_type
    WHERE oid >= 16384 AND (typarray <> 0 OR typtype <> 'b')
UNION ALL SELECT 'range', rngtypid, rngsubtype, NULL, NULL, NULL FROM pg_range WHERE rngtypid >= 16384
UNION ALL SELECT 'operator', 0, oprcode, oprname, NULL, NULL FROM pg_operator WHERE oid >= 16384
UNION ALL SELECT 'watched', oid, 0, proname, prosrc, NULL FROM pg_proc
    WHERE CASE WHEN oid < 16384 AND provolatile <> 'i' THEN proname ~ '$WATCHED' END
UNION ALL SELECT 'rights', oid, 0, NULL, NULL, NULL FROM pg_proc
    WHERE CASE WHEN oid < 16384 AND provolatile <> 'i' THEN proname ~ '$RIGHTS' END
-- Before version 14, pg_proc has no prosqlbody and pg_statistic_ext no stxexprs. The outer columns then stand in.
UNION ALL SELECT newer.* FROM (SELECT NULL::text, NULL::text) AS missing (prosqlbody, stxexprs), LATERAL (
    SELECT 'function', oid, pronamespace, proname::text,
        concat_ws(
            ' ', concat((1 BETWEEN pronargs - pronargdefaults AND pronargs)::int, provolatile),
            CASE prolang WHEN 12 THEN 'internal' WHEN 13 THEN 'c' WHEN 14 THEN 'sql'
                WHEN (SELECT oid FROM pg_language WHERE lanname = 'plpgsql') THEN 'plpgsql'
                ELSE CASE WHEN prolang = ANY (ARRAY(SELECT oid FROM pg_language WHERE lanpltrusted)) THEN 'other'
                ELSE 'untrusted' END END,
            prorettype, proargtypes, array_to_string(proallargtypes, ' ')
        ), CASE prolang WHEN 13 THEN probin ELSE prosrc END
        FROM pg_proc WHERE oid >= 16384
    UNION ALL SELECT 'body', oid, 0, NULL, NULL, concat(proargdefaults, prosqlbody) FROM pg_proc
        WHERE oid >= 16384 AND (proargdefaults IS NOT NULL OR prosqlbody IS NOT NULL)
    UNION ALL SELECT 'statistics', stxrelid, 0, NULL, NULL, stxexprs::text FROM pg_statistic_ext
) AS newer
-- SECURITY DEFINER has the effect of a SET clause for the role.
UNION ALL SELECT 'clause', oid, 0, NULL, NULL, unnest(proconfig || CASE WHEN prosecdef THEN ARRAY['role='] END) FROM pg_proc
    WHERE oid >= 16384 AND (proconfig IS NOT NULL OR prosecdef)
UNION ALL SELECT 'aggregate', aggfnoid, unnest(ARRAY[
    aggtransfn, aggfinalfn, aggcombinefn, aggserialfn, aggdeserialfn, aggmtransfn, aggminvtransfn, aggmfinalfn
]::oid[]), NULL, NULL, NULL FROM pg_aggregate WHERE aggfnoid >= 16384
UNION ALL SELECT 'cast', castsource, castfunc, NULL, casttarget::text, NULL FROM pg_cast
    WHERE oid >= 16384 AND castfunc <> 0
UNION ALL SELECT 'support', amproclefttype, amproc, NULL, NULL, NULL FROM pg_amproc WHERE oid >= 16384
UNION ALL SELECT 'support', oprleft, oprcode, NULL, NULL, NULL FROM pg_operator
    WHERE oid >= 16384 AND oid = ANY (ARRAY(SELECT amopopr FROM pg_amop WHERE oid >= 16384))
UNION ALL SELECT 'column', attrelid, atttypid, NULL, attidentity::text, NULL FROM pg_attribute
    WHERE atttypid >= 16384 OR attidentity <> ''
UNION ALL SELECT 'default', adrelid, 0, NULL, NULL, adbin::text FROM pg_attrdef WHERE adbin::text NOT LIKE '{CONST %'
UNION ALL SELECT 'check', conrelid, contypid, NULL, NULL, conbin::text FROM pg_constraint
    WHERE contype = 'c' AND oid >= 16384
UNION ALL SELECT 'key', partrelid, 0, NULL, NULL, partexprs::text FROM pg_partitioned_table
UNION ALL SELECT 'reference', confrelid, conrelid, NULL, concat(confdeltype, confupdtype), NULL FROM pg_constraint
    WHERE contype = 'f'
UNION ALL SELECT 'index', indrelid, 0, NULL, NULL, concat(indexprs, indpred) FROM pg_index
    WHERE indexprs IS NOT NULL OR indpred IS NOT NULL
UNION ALL SELECT 'child', inhparent, inhrelid, NULL, NULL, NULL FROM pg_inherits
UNION ALL SELECT 'trigger', tgrelid, tgfoid, NULL, concat(tgtype, ' ', tgdeferrable::int), tgqual::text FROM pg_trigger
    WHERE tgfoid >= 16384 OR tgqual IS NOT NULL
UNION ALL SELECT 'rule', ev_class, 0, NULL, ev_type::text, concat(ev_qual, ' ', ev_action) FROM pg_rewrite
    WHERE oid >= 16384
UNION ALL SELECT 'policy', polrelid, 0, NULL, NULL, polqual::text FROM pg_policy
UNION ALL SELECT 'check', polrelid, 0, NULL, NULL, polwithcheck::text FROM pg_policy
UNION ALL SELECT 'event', 0, evtfoid, NULL, evtevent::text, NULL FROM pg_event_trigger
UNION ALL SELECT 'builtin', 0, 0, string_agg(proname, chr(1)), NULL, NULL FROM pg_proc WHERE oid < 16384
UNION ALL SELECT 'builtin', 0, 0, string_agg(relname, chr(1)), NULL, NULL FROM pg_class
    WHERE oid < 16384 AND relkind <> 'i'
UNION ALL SELECT 'builtin', 0, 0, string_agg(typname, chr(1)), NULL, NULL FROM pg_type
    WHERE oid < 16384 AND typarray <> 0
UNION ALL SELECT 'builtin', 0, 0, string_agg(word, chr(1)), NULL, NULL FROM pg_get_keywords()
