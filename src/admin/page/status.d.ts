// What the page reads of /status, /clients and /page. Times are RFC 3339.

type Severity = "ok" | "down" | "warning" | "unchecked" | "note";

interface Verdict {
  headline: string;
  severity: Severity;
  troubles: Trouble[];
}

interface Trouble {
  kind: string;
  severity: Severity;
  title: string;
  subject: string | null;
  replica: string | null;
  since: string | null;
  doing: string | null;
  affected: string[];
  cause: string | null;
  holders: Client[];
  commands: Suggestion[];
}

interface Suggestion {
  purpose: string;
  command: string;
}

interface Client {
  id: number;
  protocol: "postgres" | "amqp";
  replica: string | null;
  address: string;
  port: number | null;
  user: string;
  state: string;
  held_seconds: number | null;
  database?: string;
  application_name?: string;
  pinned?: string | null;
  statement?: string | null;
  vhost?: string;
  connection_name?: string | null;
  queues?: string[];
  unsettled?: number;
}

interface Status extends Verdict {
  version: string;
  now: string;
  started_at: string;
  state: "serving" | "paused" | "stopping";
  paused_until: string | null;
  postgres: (Gateway & { memory_bytes: number; max_memory: number; clusters: Cluster[] }) | null;
  amqp: Broker | null;
  dependencies: Dependency[];
  forwards: Forward[];
  dead_letter_queues: DeadLetterQueue[];
  sweeps: Sweep[];
  event_counts: Record<string, number>;
  has_token: boolean;
  peers?: Peer[];
}

type Peer = { address: string } & ((Status & { error?: undefined }) | { error: string });

interface Gateway {
  clients: number;
  max_clients: number;
}

interface Service {
  condition: "up" | "failing" | "silent" | "down" | "unchecked" | "unverified";
  since: string;
}

interface Cluster extends Service {
  name: string;
  current: string | null;
  opens_at: string | null;
  last_outage?: LastOutage | null;
  standbys: Standby[];
  pools: Pool[];
}

interface Standby {
  address: string;
  lag_seconds: number | null;
  left_out: string | null;
  seen_at: string;
}

interface LastOutage {
  at: string;
  committed: number;
  replayed: number;
  lost: number;
  unknown: number;
  reasons: Record<string, number>;
}

interface Pool {
  user: string;
  database: string;
  max_connections: number;
  idle: number;
  active: number;
  waiters: number;
  longest_wait_seconds: number | null;
  pinned: { address: string; reason: string; since: string }[];
}

interface Messages {
  waiting: number;
  parked: number;
}

interface Broker extends Gateway, Service, Messages {
  servers: string[];
  current: string | null;
  resuming_clients: number;
  queues: Queue[];
}

interface Queue extends Messages {
  vhost: string;
  name: string;
  consumers: number;
  paused_consumers: number;
}

interface DeadLetterQueue {
  vhost: string;
  queue: string;
  name: string;
  depth: number;
  oldest: string | null;
}

interface Dependency extends Service {
  name: string;
}

interface Forward extends Messages {
  queue: string;
  to: string;
  state: "forwarding" | "paused" | "unauthorized" | "disconnected";
  in_flight: number;
  delivered: number;
  failures: number;
  last_error: string | null;
}

interface Sweep {
  name: string;
  last_run: string | null;
  next_run: string | null;
  found: number;
  failed: number;
  recovered_total: number;
  last_error: string | null;
}

interface RiprapEvent {
  id: number;
  event: string;
  at: string;
  subject: string;
  detail: string;
  count: number;
}

type Measure = "clients" | "active" | "waiters" | "waiting" | "parked";
type Sample = Record<Measure, number> & { at: number; is_down: boolean };
