# shellcheck shell=bash
# Finds what the other scripts need, or installs it and says so. Source it from the top folder.

say() {
    printf '==> %s\n' "$*" >&2
}

as_root() {
    if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

install_packages() {
    if ! command -v apt-get >/dev/null; then
        say "This needs what Debian calls $*. Install it, and run this again."
        exit 1
    fi
    say "Installing $* with apt-get"
    as_root apt-get update -qq
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "$@" >/dev/null
}

# need PROGRAM PACKAGE...
need() {
    command -v "$1" >/dev/null || install_packages "${@:2}"
}

newest_postgres() {
    compgen -G '/usr/lib/postgresql/*/bin/initdb' | sort -V | tail -n 1 | grep .
}

# Sets PG_BIN, unless the caller has.
need_postgres() {
    if [[ -z ${PG_BIN:-} ]] && ! newest_postgres >/dev/null; then
        install_packages postgresql-common
        say "Only Postgres's programs are wanted, so no system cluster is created or started"
        local override=/etc/postgresql-common/createcluster.d/riprap.conf
        as_root install -D -m 644 /dev/stdin "$override" <<<'create_main_cluster = false'
        install_packages postgresql
        as_root rm "$override"
    fi
    PG_BIN=${PG_BIN:-$(dirname "$(newest_postgres)")}
    export PG_BIN
}

# Sets PGBOUNCER, unless the caller has.
need_pgbouncer() {
    PGBOUNCER=${PGBOUNCER:-$(PATH=$PATH:/usr/sbin command -v pgbouncer || true)}
    if [[ -z $PGBOUNCER ]]; then
        install_packages pgbouncer
        say "Stopping and disabling the service that it came with, which would take port 6432"
        as_root service pgbouncer stop
        as_root update-rc.d pgbouncer disable
        PGBOUNCER=/usr/sbin/pgbouncer
    fi
    export PGBOUNCER
}

need_rust() {
    if ! command -v cargo >/dev/null; then
        say "This needs Rust. Install it from https://rustup.rs, and run this again."
        exit 1
    fi
    need cc gcc libc6-dev
}

# Sets RIPRAP_BIN, unless the caller has.
need_riprap() {
    if [[ -z ${RIPRAP_BIN:-} ]]; then
        need_rust
        say "Building riprap"
        cargo build --release --locked
        RIPRAP_BIN=${CARGO_TARGET_DIR:-target}/release/riprap
    fi
    export RIPRAP_BIN
}
