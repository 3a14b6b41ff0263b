// Turns a status into findings: what is wrong, since when, what riprap is doing about it, and what is waiting.

import { age, clock, compact, count, duration, list, mebibytes, number, sum } from "./text.js";

/**
 * @typedef {object} Finding
 * @property {"down" | "warn" | "lost"} tone
 * @property {string} title
 * @property {string} [name] What the headline calls a thing that is down.
 * @property {string} [subject]
 * @property {string | null} [since]
 * @property {string} doing
 * @property {string} [waiting]
 * @property {string | null} [cause]
 * @typedef {(status: Status) => Finding[]} Finder
 */

/** A wait for a connection that is shorter than this is ordinary pooling. */
const SLOW_SECONDS = 1;
/** So that many full pools cannot push other findings off the screen. */
const MAX_FULL_POOLS = 3;
/** The part of `postgres.max_memory` that is worth a warning. */
const NEARLY_FULL = 0.8;

/** @param {Status} status */
export const clusters = (status) => status.postgres?.clusters ?? [];
/** @param {Status} status */
export const pools = (status) => clusters(status).flatMap((cluster) => cluster.pools);
/** @param {Service} service */
export const isDown = (service) => service.breaker !== "closed";

/** Most severe first. @type {Finder} */
export function findings(status) {
  const all = [postgres, broker, dependencies, replica, saturation, forwards, sweeps];
  return all.flatMap((find) => find(status));
}

/** @param {Finding[]} found */
export function headline(found) {
  const names = [...new Set(compact(found.map((finding) => finding.name)))];
  if (names.length === 0) return found[0]?.title ?? "Everything is up";
  return `${list(names)} ${names.length === 1 ? "is" : "are"} down`.replace(/^the /, "The ");
}

/** @type {(status: Status, peers: Peer[]) => Finding[]} */
export function peerFindings(status, peers) {
  /** @param {Status} replica */
  const hasOutage = (replica) => findings(replica)[0]?.tone === "down";
  const unreachable = peers.filter((peer) => peer.error);
  const withOutage = peers.filter((peer) => peer.error === undefined && hasOutage(peer) && !hasOutage(status));
  return compact([
    unreachable.length > 0 && {
      tone: "warn",
      title: `No answer from ${count(unreachable.length, "other replica")}`,
      subject: list(unreachable.map((peer) => peer.address)),
      doing: "Serving its own clients. A pause, a reload or a cancel reaches only the replicas that answer.",
    },
    withOutage.length > 0 && {
      tone: "warn",
      title: "Another replica has an outage",
      subject: list(withOutage.map((peer) => peer.address)),
      doing: "Serving its own clients: this replica sees no outage.",
    },
  ]);
}

/** @type {(name: string, service: Service) => Omit<Finding, "doing">} */
const outage = (name, { since, last_error }) => ({ tone: "down", name, title: name, since, cause: last_error });

/** @type {Finder} */
function postgres(status) {
  return clusters(status)
    .filter(isDown)
    .map((cluster) => {
      const left = cluster.opens_at && ` for up to ${duration(-age(status, cluster.opens_at))} more`;
      const holding = `Holding new statements${left || ""}, and reconnecting. Clients stay connected.`;
      const open = "Failing new statements with an error that says to retry, and reconnecting.";
      return {
        ...outage("Postgres", cluster),
        subject: cluster.name,
        doing: cluster.breaker === "holding" ? holding : open,
        waiting: waiting(queued(cluster.pools), ...heldWork(status)),
      };
    });
}

/** @type {Finder} */
function broker({ amqp }) {
  if (!amqp || !isDown(amqp)) return [];
  const holding = "Keeping clients connected, and reconnecting. Their channels will be restored.";
  return [
    {
      ...outage("the broker", amqp),
      title: "AMQP broker",
      subject: amqp.servers.join(", "),
      doing: amqp.breaker === "holding" ? holding : "Turning clients away until the broker is back.",
      waiting: waiting(countIfAny(amqp.resuming_clients, "client"), countIfAny(amqp.waiting, "message")),
    },
  ];
}

/** @type {Finder} */
function dependencies(status) {
  return status.dependencies.filter(isDown).map((dependency) => ({
    ...outage(dependency.name, dependency),
    subject: "HTTP dependency",
    doing: "Pausing the queues that depend on it, and probing it until it answers.",
    waiting: waiting(...heldWork(status)),
  }));
}

/** @type {Finder} */
function replica(status) {
  if (status.state === "stopping") {
    return [{ tone: "warn", title: "riprap is stopping", doing: "Letting the work in hand finish." }];
  }
  if (!status.paused_until) return [];
  const end = `${clock(status.paused_until)}, in ${duration(-age(status, status.paused_until))}`;
  const doing = `Holding new transactions until ${end}. “riprap resume” ends the pause now.`;
  return [{ tone: "warn", title: "riprap is paused", doing, waiting: waiting(queued(pools(status))) }];
}

/** @type {Finder} */
function saturation(status) {
  const full = clusters(status)
    .filter((cluster) => !isDown(cluster) && !status.paused_until)
    .flatMap((cluster) => cluster.pools)
    .filter((pool) => (pool.longest_wait_seconds ?? 0) >= SLOW_SECONDS);
  /** @type {Finding[]} */
  const found = full.slice(0, MAX_FULL_POOLS).map((pool) => ({
    tone: "warn",
    title: "Clients are waiting for a connection",
    subject: `${pool.user} on ${pool.database}`,
    doing: "Serving them in turn, as connections come free.",
    waiting: waiting(queued([pool])),
    cause: `${pool.active} in use, of which ${pool.pinned.length} pinned`,
  }));
  for (const [name, gateway] of Object.entries({ Postgres: status.postgres, AMQP: status.amqp })) {
    if (!gateway?.max_clients || gateway.clients < gateway.max_clients) continue;
    const doing = `Refusing new ones, since max_clients is ${number(gateway.max_clients)}.`;
    found.push({ tone: "warn", title: `No room for more ${name} clients`, doing });
  }
  const { memory_bytes: used = 0, max_memory: most = Infinity } = status.postgres ?? {};
  if (used >= most * NEARLY_FULL) {
    found.push({
      tone: "warn",
      title: "Postgres clients are near their memory limit",
      doing: "Past postgres.max_memory, the client that holds most is closed.",
      cause: `${mebibytes(used)} of ${mebibytes(most)} in use`,
    });
  }
  return found;
}

/** @type {Finder} */
function forwards(status) {
  /** @type {Record<string, string>} */
  const doing = {
    unauthorized: "Its token was refused. Trying again when that changes, and once a minute.",
    disconnected: "It has lost the broker, and is reconnecting.",
  };
  return status.forwards
    .filter((forward) => doing[forward.state])
    .map((forward) => ({
      tone: "warn",
      title: "Forwarding has stopped",
      subject: `${forward.queue} to ${forward.to}`,
      doing: doing[forward.state],
      waiting: "Its messages, in their queue",
      cause: forward.last_error,
    }));
}

/** @type {Finder} */
function sweeps(status) {
  return status.sweeps
    .filter((sweep) => sweep.last_error)
    .map(({ name, next_run, last_error }) => ({
      tone: "warn",
      title: "A recovery sweep failed",
      subject: name,
      doing: `Sweeping again ${next_run ? `in ${duration(-age(status, next_run))}` : "once it can connect"}.`,
      cause: last_error,
    }));
}

/** @type {(amount: number, noun: string) => string | false} */
const countIfAny = (amount, noun) => amount > 0 && count(amount, noun);
/** @param {(string | false)[]} parts */
const waiting = (...parts) => compact(parts).join("\n") || "Nothing";

/** @param {Pool[]} pools */
function queued(pools) {
  const longest = pools.reduce((most, pool) => Math.max(most, pool.longest_wait_seconds ?? 0), 0);
  const clients = countIfAny(sum(pools, "waiters"), "client");
  return clients && `${clients}, the longest for ${duration(longest * 1000)}`;
}

/** The status does not say which outage holds which message, so these are the replica's totals. @param {Status} status */
function heldWork({ amqp, forwards }) {
  const messages = countIfAny(sum(compact([amqp, ...forwards]), "waiting"), "message");
  const consumers = countIfAny(sum(amqp?.queues ?? [], "paused_consumers"), "paused consumer");
  const paused = forwards.filter((forward) => forward.state === "paused");
  return [messages && `${messages} to retry`, consumers, countIfAny(paused.length, "paused forward")];
}
