# shellcheck shell=bash
# Finds what the other scripts need, or installs it and says so. Source it from the top folder.

say() {
    printf '==> %s\n' "$*" >&2
}

fail() {
    say "$@"
    exit 1
}

as_root() {
    if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

install_packages() {
    command -v apt-get >/dev/null || fail "This needs what Debian calls $*. Install it, and run this again."
    say "Installing $* with apt-get"
    as_root apt-get update -qq
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "$@" >/dev/null
}

# install_without_service PACKAGE [SERVICE]
install_without_service() {
    install_packages "$1"
    say "Only its programs are wanted, so the service that it came with is stopped and disabled"
    # Where the package could not start it, as in a container, stopping it may fail.
    as_root service "${2:-$1}" stop || true
    as_root update-rc.d "${2:-$1}" disable || as_root systemctl disable "${2:-$1}"
}

# need PROGRAM PACKAGE...
need() {
    command -v "$1" >/dev/null || install_packages "${@:2}"
}

# need_daemon VARIABLE PROGRAM PACKAGE [SERVICE]. Sets VARIABLE to the program's path, unless the caller has.
need_daemon() {
    local path=${!1:-} search=$PATH:/usr/sbin
    if [[ -z $path ]]; then
        PATH=$search command -v "$2" >/dev/null || install_without_service "${@:3}"
        path=$(PATH=$search command -v "$2")
    fi
    export "$1=$path"
}

# need_venv PYTHON FOLDER REQUIREMENTS. Installs them again whenever the file has changed.
need_venv() {
    cmp -s "$3" "$2/installed.txt" && return
    "$1" -c 'import ensurepip' 2>/dev/null || install_packages python3-venv
    say "Installing $3 in $2"
    "$1" -m venv --clear "$2"
    "$2/bin/pip" install --quiet --disable-pip-version-check -r "$3"
    cp "$3" "$2/installed.txt"
}

# exec_python MODULE [ARGUMENT...]. Replaces the shell with a module of scripts/.
exec_python() {
    need python3 python3
    PYTHONPATH=scripts exec python3 -B -u -m "$@"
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

need_pgbouncer() { need_daemon PGBOUNCER pgbouncer pgbouncer; }
need_haproxy() { need_daemon HAPROXY haproxy haproxy; }
need_etcd() { need_daemon ETCD etcd etcd-server etcd; }

need_pgbouncer_exporter() {
    [[ -e /usr/bin/prometheus-pgbouncer-exporter ]] || install_without_service prometheus-pgbouncer-exporter
}

# Sets RABBIT_BIN, unless the caller has.
need_rabbitmq() {
    if [[ -z ${RABBIT_BIN:-} ]]; then
        RABBIT_BIN=/usr/lib/rabbitmq/bin
        [[ -e $RABBIT_BIN/rabbitmq-server ]] || install_without_service rabbitmq-server
    fi
    export RABBIT_BIN
}

# Sets PATRONI, unless the caller has. As root, the user postgres must be able to run it.
need_patroni() {
    if [[ -z ${PATRONI:-} ]]; then
        local folder=${CARGO_TARGET_DIR:-target}/patroni
        # The system's Python, since the user postgres may be unable to read another.
        need_venv /usr/bin/python3 "$folder" scripts/failover/requirements.txt
        PATRONI=$folder/bin/patroni
    fi
    export PATRONI
}

# A benchmark row names these in its `needs`.
need_openssl() { need openssl openssl; }
need_strace() { need strace strace; }
need_valgrind() { need callgrind_control valgrind; }

# Sets CHROMIUM, unless the caller has.
need_chromium() {
    CHROMIUM=${CHROMIUM:-$(command -v chromium || command -v google-chrome || true)}
    if [[ -z $CHROMIUM ]]; then
        install_packages chromium
        CHROMIUM=chromium
    fi
    export CHROMIUM
}

need_rust() {
    command -v cargo >/dev/null || fail "This needs Rust. Install it from https://rustup.rs, and run this again."
    need cc gcc libc6-dev
}

need_cargo_fuzz() {
    need_rust
    need c++ g++
    if ! cargo fuzz --version &>/dev/null; then
        say "Installing cargo-fuzz with cargo install"
        cargo install --locked cargo-fuzz
    fi
}

# What the end-to-end tests run, besides the two servers.
need_test_tools() {
    need_pgbouncer
    need_pgbouncer_exporter
    need_haproxy
    need systemd-socket-activate systemd
    need_chromium
    need unshare util-linux
    PATH=$PATH:/usr/sbin:/sbin need ip iproute2
    say "Installing the drivers that are missing"
    tests/drivers/install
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

# Sets STUB_BIN, the benchmark's stub server and load.
need_stub() {
    need_rust
    local folder=${CARGO_TARGET_DIR:-target}/bench/stub
    cargo build --quiet --release --locked --manifest-path benches/stub/Cargo.toml --target-dir "$folder"
    export STUB_BIN=$folder/release/stub
}
