//! Why each remaining setting has no place in riprap's settings.

use super::notes::Notes;
use super::parameters::Parameters;

/// The keys, with spaces between, and their reason.
const REASONS: [(&str, &str); 27] = [
    ("admin_users stats_users", "the console lets in whoever has the admin token; set token_file under [admin]"),
    (
        "reserve_pool reserve_pool_size reserve_pool_timeout",
        "riprap has no reserve; raise max_connections if you need it",
    ),
    ("max_db_client_connections max_user_client_connections", "only max_clients limits the clients, all together"),
    ("client_idle_timeout", "riprap does not close idle clients"),
    ("transaction_timeout", "riprap has no such bound; Postgres 17 has a setting of this name"),
    ("server_connect_timeout client_login_timeout", "connect_timeout bounds each step of a login"),
    ("server_login_retry", "riprap tries a lost server several times a second, and clients wait up to outage_timeout"),
    ("server_reset_query server_reset_query_always", "riprap itself resets whatever a client leaves in a session"),
    ("server_check_query server_check_delay", "riprap notices a dead connection, and takes another"),
    ("server_fast_close server_round_robin", "riprap chooses and closes server connections by its own rules"),
    ("server_lifetime", "riprap has one server_lifetime for all databases"),
    (
        "connect_query",
        "riprap runs no query on a new connection; put settings in the route's parameters, or use ALTER ROLE",
    ),
    ("password", "it has no effect without user="),
    (
        "ignore_startup_parameters",
        "riprap passes every startup parameter on, so those that were ignored now take effect",
    ),
    ("track_extra_parameters", "every setting follows its client"),
    ("disable_pqexec", "riprap cannot refuse the simple query protocol"),
    ("logfile syslog syslog_facility syslog_ident", "riprap logs to standard error"),
    (
        "verbose log_connections log_disconnections log_pooler_errors log_stats stats_period",
        "RUST_LOG chooses what is logged, and /metrics has the statistics",
    ),
    ("pidfile user job_name service_name conffile", "riprap stays in the foreground, as the user who starts it"),
    ("so_reuseport peer_id", "one riprap uses every core, and `riprap run --takeover` replaces a running one"),
    (
        "dns_max_ttl dns_nxdomain_ttl dns_zone_check_period resolv_conf",
        "the system looks a name up for each new connection",
    ),
    ("tcp_keepcnt tcp_keepintvl tcp_user_timeout", "keepalive sets these together"),
    (
        "client_tls_protocols client_tls_ciphers client_tls13_ciphers client_tls_dheparams client_tls_ecdhcurve \
         server_tls_protocols server_tls_ciphers server_tls13_ciphers",
        "riprap speaks TLS 1.2 and 1.3, with a fixed list of ciphers",
    ),
    (
        "client_tls_ca_file client_tls_cert_file client_tls_key_file server_tls_ca_file server_tls_cert_file \
         server_tls_key_file",
        "this sslmode does not use it",
    ),
    (
        "auth_hba_file auth_ident_file auth_ldap_options auth_user auth_query auth_dbname",
        "this auth_type does not use it",
    ),
    ("autodb_idle_timeout pool_idle_timeout", "riprap forgets an unused pool after an hour"),
    (
        "pkt_buf max_packet_size listen_backlog sbuf_loopcnt tcp_defer_accept tcp_socket_buffer suspend_timeout \
         cancel_wait_timeout query_wait_notify login_notify_message scram_iterations",
        "riprap has no such setting",
    ),
];

pub(super) fn note(remaining: &Parameters, notes: &mut Notes) {
    for entry in remaining.iter() {
        notes.dropped(entry, reason(entry.key()).unwrap_or("PgBouncer 1.25 has no such setting either"));
    }
}

pub(super) fn is_known(key: &str) -> bool {
    reason(key).is_some()
}

fn reason(key: &str) -> Option<&'static str> {
    REASONS.iter().find(|(keys, _)| keys.split(' ').any(|known| known == key)).map(|(_, reason)| *reason)
}
