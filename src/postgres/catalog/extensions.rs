//! What the C functions of well-known extensions do. Any other is taken to leave the session alone.

use crate::postgres::sql::{Behaviour, Code, Pin, is_among};

/// Functions whose state survives `DISCARD ALL`.
pub const LASTING: [&[u8]; 9] = [
    b"dblink_connect",
    b"dblink_connect_u",
    b"http_set_curlopt",
    b"isn_weak",
    b"pgv_insert",
    b"pgv_set",
    b"sepgsql_setcon",
    b"set_user",
    b"set_user_u",
];

/// The extensions that have such functions, as the elements of an array.
pub const WITH_LASTING_STATE: &str = "dblink,http,isn,pg_variables,refint,set_user";

/// The libraries whose volatile functions neither write nor act outside the database, apart from what [`behaviour`] says.
const PURE: &str = "_int address_standardizer amcheck autoinc btree_gin btree_gist citext cube earthdistance \
    fuzzystrmatch hstore insert_username isn ltree moddatetime pageinspect pg_buffercache pg_freespacemap pg_hashids \
    pg_prewarm pg_stat_statements pg_trgm pg_uuidv7 pg_walinspect pgcrypto pgrowlocks pgstattuple pgxml plperl plpgsql \
    pltcl postgis postgis_raster postgis_sfcgal rtpostgis seg sslinfo tablefunc tcn unaccent uuid vector";
/// The libraries whose volatile functions may write, but only to the database.
const WRITING: &str = "lo postgis_topology refint timescaledb";

/// What a volatile function may do, going by its library, such as `$libdir/postgis-3`.
pub fn of_volatile(path: &[u8]) -> Behaviour {
    let file = path.rsplit(|byte| *byte == b'/').next().unwrap_or_default();
    let library = file.split(|byte| matches!(byte, b'-' | b'.')).next().unwrap_or_default();
    match (is_among(library, PURE), is_among(library, WRITING)) {
        (true, _) => Behaviour::default(),
        (_, true) => Behaviour::writing(),
        _ => Behaviour::writing().and(&Behaviour::external()),
    }
}

pub fn behaviour(name: &[u8]) -> Behaviour {
    let like = |sql: &str| Code::read(b"sql", sql.as_bytes()).behaviour;
    match name {
        _ if LASTING.contains(&name) => Behaviour::pinning(Pin::ServerCode),
        b"crosstab" | b"crosstab2" | b"crosstab3" | b"crosstab4" | b"connectby" | b"xpath_table" => {
            Behaviour::unreadable()
        }
        // This trigger of refint cascades, and its backend keeps plans that hold the values of earlier rows.
        b"check_foreign_key" => Behaviour::unreadable().and(&Behaviour::pinning(Pin::ServerCode)),
        b"set_limit" => like("SET pg_trgm.similarity_threshold = 0"),
        b"triggered_change_notification" => like("NOTIFY tcn"),
        b"autoinc" => like("SELECT nextval('')"),
        _ => Behaviour::default(),
    }
}
