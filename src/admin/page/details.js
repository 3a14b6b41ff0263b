// The sections below the headline: each service's state, the tables and the timeline.

import { clusters, findings, headline, isDown, pools } from "./findings.js";
import { age, clock, count, duration, el, number, set } from "./text.js";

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

/** @type {Record<string, [tone: string, title: string]>} */
export const EVENTS = {
  connection_failed: ["down", "Connection failed"],
  connection_restored: ["up", "Connection restored"],
  error: ["warn", "Error"],
  maintenance: ["warn", "Maintenance"],
  failover: ["warn", "Failover"],
  transactions_recovered: ["up", "Transactions carried through"],
  transactions_lost: ["warn", "Transactions not carried through"],
  message_parked: ["warn", "Message parked"],
  parked_messages_gone: ["warn", "Parked messages gone"],
  job_recovered: ["up", "Job recovered"],
};

/** @param {Status} status */
export function services(status) {
  /** @type {(name: string, where: string, service: Service) => Element} */
  const tile = (name, where, service) => {
    const state = isDown(service) ? "down" : "up";
    const time = service.since ? ` ${duration(age(status, service.since))}` : "";
    return el(`div.card.${state}`, el("b.dot", name), el("em", state + time), el("code", where));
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
  /** @type {(a: Pool, b: Pool) => number} */
  const busiest = (a, b) => Math.sign(b.waiters) - Math.sign(a.waiters);
  return [
    table("Other replicas", peers, {
      Address: (it) => it.address,
      State: (it) => {
        if (it.error !== undefined) return el("span.dot.down", `No answer: ${it.error}`);
        const found = findings(it);
        return el(`span.dot.${found[0]?.tone ?? "up"}`, headline(found));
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
      Queue: (it) => set(el("span", it.queue), { title: it.to }),
      State: (it) => el(`span.dot.${it.state === "forwarding" ? "up" : "warn"}`, it.state),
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
  const readers = Object.values(columns);
  const rows = items.slice(0, MAX_ROWS).map((item) =>
    el(
      "tr",
      readers.map((read) => cell(read(item))),
    ),
  );
  const names = Object.entries(columns).map(([name, read]) =>
    el(typeof read(items[0]) === "number" ? "th.number" : "th", name),
  );
  const more = items.length - MAX_ROWS;
  return el(
    "section.card",
    el("h2", title),
    el("div.scroll", el("table", el("thead", el("tr", names)), el("tbody", rows))),
    more > 0 && el("p.quiet", `${count(more, "more row")} in /status`),
  );
}

/** @param {Node | string | number} value */
function cell(value) {
  return typeof value === "number" ? el(`td.number.${value ? "" : "zero"}`, number(value)) : el("td", value);
}

/** Newest first. Repeats are merged, so that they cannot push out other events. @param {RiprapEvent[]} events */
export function timeline(events) {
  /** @type {(RiprapEvent & { times: number })[]} */
  const entries = [];
  for (const event of events) {
    const run = entries.slice(entries.findLastIndex((it) => !REPEATING_EVENTS.includes(it.event)) + 1);
    const same = run.find((it) => it.event === event.event && it.subject === event.subject);
    if (same) same.times += 1;
    else entries.push({ ...event, times: 1 });
  }
  if (entries.length === 0) return [el("li.quiet", "Nothing has happened since riprap started.")];
  return entries.slice(0, MAX_ENTRIES).map(({ event, at, subject, detail, times }) => {
    const [tone, title] = EVENTS[event];
    return el(
      `li.${tone}`,
      set(el("time", clock(at)), { title: at }),
      el("b.dot", title, times > 1 && el("em", `×${times}`)),
      el("code", subject),
      el("p", detail),
    );
  });
}
