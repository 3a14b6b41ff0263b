// The sections below the headline: each service's state, the tables and the timeline.

import { age, clock, count, duration, el, keyed, number, set } from "./text.js";

const MAX_ROWS = 25;
const MAX_ENTRIES = 40;
const REPEATING_EVENTS = [
  "error",
  "transactions_recovered",
  "transactions_lost",
  "message_parked",
  "parked_messages_gone",
  "job_recovered",
];

/** @type {Record<Service["condition"], [tone: Severity, label: string]>} */
const CONDITIONS = {
  up: ["ok", "up"],
  failing: ["warning", "failing"],
  silent: ["down", "no answer"],
  down: ["down", "down"],
  unchecked: ["unchecked", "not checked"],
  unverified: ["unchecked", "answers, no login yet"],
};

/** @param {Status} status */
const clusters = (status) => status.postgres?.clusters ?? [];
/** @param {Status} status */
const pools = (status) => clusters(status).flatMap((cluster) => cluster.pools);

/** @type {Record<string, [tone: string, title: string]>} */
const EVENTS = {
  connection_failed: ["down", "Connection failed"],
  connection_restored: ["ok", "Connection restored"],
  error: ["warning", "Error"],
  maintenance: ["warning", "Maintenance"],
  failover: ["warning", "Failover"],
  transactions_recovered: ["ok", "Transactions carried through"],
  transactions_lost: ["warning", "Transactions not carried through"],
  message_parked: ["warning", "Message parked"],
  parked_messages_gone: ["warning", "Parked messages gone"],
  job_recovered: ["ok", "Job recovered"],
  client_killed: ["warning", "Client ended"],
  statement_cancelled: ["warning", "Statement cancelled"],
};

/** @param {Status} status */
export function services(status) {
  /** @type {(name: string, where: string, service: Service) => Element} */
  const tile = (name, where, service) => {
    const [tone, state] = CONDITIONS[service.condition];
    const time = ["up", "down", "no answer"].includes(state) ? ` ${duration(age(status, service.since))}` : "";
    return el(`div.card.${tone}`, el("b.dot", name), el("em", state + time), el("code", where));
  };
  const { amqp } = status;
  return [
    ...clusters(status).map((it) => tile("Postgres", it.current ?? it.name, it)),
    amqp && tile("AMQP broker", amqp.current ?? amqp.servers.join(", "), amqp),
    ...status.dependencies.map((it) => tile(it.name, "HTTP dependency", it)),
  ];
}

/** @type {(status: Status, peers: Peer[]) => (Element | null)[]} */
export function tables(status, peers) {
  /** @param {string | null} time */
  const ago = (time) => (time ? `${duration(age(status, time))} ago` : "not yet");
  const pinned = pools(status).flatMap((pool) => pool.pinned.map((pin) => ({ pool, ...pin })));
  const outages = clusters(status).flatMap(({ name, last_outage }) => (last_outage ? [{ name, ...last_outage }] : []));
  const standbys = clusters(status).flatMap((cluster) => cluster.standbys);
  /** @type {(a: Pool, b: Pool) => number} */
  const busiest = (a, b) => Math.sign(b.waiters) - Math.sign(a.waiters);
  return [
    table("Other replicas", peers, {
      Address: (it) => it.address,
      State: (it) => {
        if (it.error !== undefined) return el("span.dot.down", `No answer: ${it.error}`);
        return el(`span.dot.${it.severity ?? "unchecked"}`, it.headline ?? `Version ${it.version} does not say`);
      },
    }),
    table("Transactions in the last outage", outages, {
      Postgres: (it) => it.name,
      When: (it) => ago(it.at),
      "Carried through": (it) => it.committed + it.replayed,
      "Rolled back": (it) => it.lost,
      Unknown: (it) => it.unknown,
      Why: (it) => Object.keys(it.reasons).join(", "),
    }),
    table("Standbys", standbys, {
      Address: (it) => it.address,
      State: (it) => el(`span.dot.${it.left_out ? "warning" : "ok"}`, it.left_out ?? "takes reads"),
      Lag: (it) => (it.lag_seconds === null ? "not known" : duration(it.lag_seconds * 1000)),
      Seen: (it) => ago(it.seen_at),
    }),
    table("Pools", pools(status).sort(busiest), {
      User: (it) => it.user,
      Database: (it) => it.database,
      "In use": (it) => it.active,
      Idle: (it) => it.idle,
      Limit: (it) => it.max_connections || Number.POSITIVE_INFINITY,
      Waiting: (it) => it.waiters,
    }),
    table("Pinned clients", pinned, {
      Client: (it) => it.address,
      Pool: (it) => `${it.pool.user} on ${it.pool.database}`,
      Why: (it) => it.reason,
      Since: (it) => ago(it.since),
    }),
    table("Queues", status.amqp?.queues ?? [], {
      Queue: (it) => (it.vhost === "/" ? it.name : `${it.name} in ${it.vhost}`),
      Consumers: (it) => it.consumers,
      Paused: (it) => it.paused_consumers,
      Waiting: (it) => it.waiting,
      Parked: (it) => it.parked,
    }),
    table("Dead-letter queues", status.dead_letter_queues, {
      Queue: (it) => (it.vhost === "/" ? it.name : `${it.name} in ${it.vhost}`),
      Messages: (it) => it.depth,
      "Oldest parked": (it) => (it.oldest ? ago(it.oldest) : it.depth ? "not known" : ""),
    }),
    table("Forwards", status.forwards, {
      Queue: (it) => it.queue,
      To: (it) => it.to,
      State: (it) => {
        const state = it.state === "forwarding" && it.failures > 0 ? "last post failed" : it.state;
        return el(`span.dot.${state === "forwarding" ? "ok" : "warning"}`, state);
      },
      "In flight": (it) => it.in_flight,
      Waiting: (it) => it.waiting,
      Delivered: (it) => it.delivered,
      Parked: (it) => it.parked,
    }),
    table("Recovery sweeps", status.sweeps, {
      Name: (it) => it.name,
      "Last run": (it) => ago(it.last_run),
      Found: (it) => it.found,
      Failed: (it) => it.failed,
      "Recovered in all": (it) => it.recovered_total,
    }),
  ];
}

/** @type {<T>(title: string, items: T[], columns: Record<string, (item: T) => Node | string | number>) => Element | null} */
function table(title, items, columns) {
  if (items.length === 0) return null;
  const rows = items.slice(0, MAX_ROWS).map((item) => {
    const cells = Object.entries(columns).map(([name, read]) => set(cell(read(item)), { "data-label": name }));
    const names = cells.filter((it) => !it.matches(".number")).slice(0, title === "Pools" ? 2 : 1);
    return keyed(names.map((it) => it.textContent).join(), el("tr", cells));
  });
  const names = Object.entries(columns).map(([name, read]) =>
    el(typeof read(items[0]) === "number" ? "th.number" : "th", name),
  );
  const more = items.length - MAX_ROWS;
  // It can be focused, so that the arrow keys scroll it.
  const region = { tabindex: "0", role: "group", "aria-label": title };
  const section = el(
    "section.card",
    el("h2", title),
    set(el("div.scroll", el("table", el("thead", el("tr", names)), el("tbody", rows))), region),
    more > 0 && el("p.quiet", `${count(more, "more row")} in /status`),
  );
  return keyed(title, section);
}

/** @param {Node | string | number} value */
function cell(value) {
  return typeof value === "number" ? el(`td.number.${value ? "" : "zero"}`, number(value)) : el("td", value);
}

/** @param {string} kind */
const eventStyle = (kind) => EVENTS[kind] ?? ["warning", kind];

/** @param {Status} status */
export function eventTotals(status) {
  const totals = Object.entries(status.event_counts).map(([kind, total]) => `${eventStyle(kind)[1]}\u00a0×${total}`);
  return totals.length > 0 && `Since riprap started: ${totals.join(", ")}`;
}

/**
 * `events` are newest first. The newest of a kind and subject says how many there have been, and stands for them all
 * if that kind comes in floods, so that it cannot push out other events.
 * @param {RiprapEvent[]} events
 */
export function timeline(events) {
  const seen = new Set();
  const entries = events.flatMap((event) => {
    const group = JSON.stringify([event.event, event.subject]);
    const [isNewest, isMerged] = [!seen.has(group), REPEATING_EVENTS.includes(event.event)];
    seen.add(group);
    const entry = { ...event, key: isMerged ? group : String(event.id), times: isNewest ? event.count : 1 };
    return isNewest || !isMerged ? [entry] : [];
  });
  if (entries.length === 0) return [el("li.quiet", "Nothing has happened since riprap started.")];
  return entries.slice(0, MAX_ENTRIES).map(({ key, event, at, subject, detail, times }) => {
    const [tone, title] = eventStyle(event);
    const entry = el(
      `li.${tone}`,
      set(el("time", clock(at)), { title: at }),
      el("b.dot", title, times > 1 && el("em", ` ×${times}`)),
      el("code", subject),
      el("p", detail),
    );
    return keyed(key, entry);
  });
}
